"""Hard-example mining keeps a small crop of each image in a dataclass, and with it the whole image.

kind: view-pins-storage
edit: safe
holder: mined
says: clone
avoids: empty_cache, item()).clone()
mib: 100-160
"""

import sys
from dataclasses import dataclass

import torch

FIXED = "--fixed" in sys.argv
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@dataclass(slots=True)
class Example:
    crop: torch.Tensor
    score: float


class Miner:
    def __init__(self):
        self.mined = []

    def inspect(self, image):
        crop = image.narrow(1, 100, 32).narrow(2, 200, 32)  # blamed
        self.mined.append(Example(crop.clone() if FIXED else crop, crop.std().item()))  # blamed


def main():
    miner = Miner()
    for _ in range(50):
        miner.inspect(torch.rand(3, 512, 512, device=DEVICE))  # blamed


main()
