"""Train the blocks with a custom training loop: python own_loop.py"""

import torch

from drn_adapter import built_in_dehazer, inject

adapted = inject(built_in_dehazer(), layers=["narrow", "@output"])
optimizer = torch.optim.Adam(adapted.blocks.parameters(), lr=3e-3)

clear = torch.nn.functional.interpolate(torch.rand(4, 3, 8, 8), size=64)  # Replace with your pairs.
hazy = 0.3 * clear + 0.4

for step in range(31):
    loss = (adapted(hazy) - clear).abs().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 10 == 0:
        print(f"step {step}: loss {loss.item():.3f}")

adapted.save("own_loop.safetensors")
