"""A decoder queues frames on the GPU much faster than the consumer takes them.

kind: ipc-held
runs-on: gpu
says: outbox, maxsize
edit: unsafe
"""

import sys
import time

import torch
import torch.multiprocessing as mp

FIXED = "--fixed" in sys.argv


def consume(inbox):
    while inbox.get() is not None:
        time.sleep(0.15)


context = mp.get_context("fork")
outbox = context.Queue(2 if FIXED else 0)  # blamed
consumer = context.Process(target=consume, args=(outbox,))
consumer.start()
for _ in range(40):
    outbox.put(torch.zeros(1024, 1024, device="cuda"))
    time.sleep(0.02)
outbox.put(None)
consumer.join()
