"""Adapt on several processes: torchrun --nproc-per-node 2 many_processes.py IMAGES"""

import os
import sys

import torch

from drn_adapter import adapt, built_in_dehazer

device = f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu"

# Every rank makes the same call. The images are sharded among them, and rank 0 writes the file.
adapt(built_in_dehazer().to(device), sys.argv[1], steps=30, save_to="fog.safetensors")
