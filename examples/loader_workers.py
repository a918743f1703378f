"""A dataset normalises its pictures on the GPU, so each of the loader's workers opens a CUDA context."""

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Pictures(Dataset):
    def __len__(self):
        return 256

    def __getitem__(self, index):
        picture = torch.rand(3, 64, 64).cuda()
        return (picture - 0.5).cpu(), index % 10


if __name__ == "__main__":
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 64 * 64, 10)).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for pictures, labels in DataLoader(Pictures(), 16, num_workers=2, multiprocessing_context="spawn"):
        nn.functional.cross_entropy(model(pictures.cuda()), labels.cuda()).backward()
        optimizer.step()
        optimizer.zero_grad()
