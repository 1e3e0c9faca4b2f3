"""Adapt inside a codebase that has its own DataLoader: python existing_codebase.py IMAGES"""

import sys
from pathlib import Path

from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms.functional import to_tensor

from drn_adapter import adapt, built_in_dehazer


class HazyDataset(Dataset):
    def __init__(self, directory):
        self.paths = sorted(Path(directory).iterdir())

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        image = Image.open(self.paths[index]).convert("RGB").resize((256, 256))
        return {"hazy": to_tensor(image), "name": self.paths[index].name}


model = built_in_dehazer()  # Replace with your model.
loader = DataLoader(HazyDataset(sys.argv[1]), batch_size=4)

model = adapt(model, loader)  # The only new line.

for batch in loader:
    print(batch["name"], model(batch["hazy"]).shape)
