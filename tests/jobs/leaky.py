"""Trains until the file `stop` exists, and uses up whatever its arguments name."""

import os
import sys
import time

import torch

LEAKS = sys.argv[1:]
kept = []


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 1 << 20

    def __getitem__(self, index):
        if "worker" in LEAKS:
            kept.append(b"x" * (1 << 20))
        return torch.ones(4)


model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step, batch in enumerate(torch.utils.data.DataLoader(Samples(), num_workers=2), 1):
    model(batch).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if "host" in LEAKS:
        kept.append(torch.ones(1 << 18))
    if "descriptors" in LEAKS:
        kept.append(os.open(os.devnull, os.O_RDONLY))
    if "shm" in LEAKS:
        kept.append(torch.ones(1 << 16).share_memory_())
    if "disk" in LEAKS and step == 10:
        # As Trainer does: the probe sees only the smaller file.
        os.makedirs("disk/step-10")
        with open("disk/step-10/model.safetensors", "wb") as weights:
            weights.write(bytes(4 << 20))
        torch.save(torch.ones(1 << 18), "disk/step-10/optimizer.pt")
    if os.path.exists("stop"):
        break
    time.sleep(0.1)
