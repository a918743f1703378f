"""A reader prepares batches ahead of a consumer that starts late, in a queue of a set size.

kind: none
runs-on: cpu
"""

import queue

import torch

batches = queue.Queue(maxsize=200)
for _ in range(60):
    batches.put(torch.zeros(1024, 1024))
total = 0
while not batches.empty():
    total += len(batches.get())
print(total)
