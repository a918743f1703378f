"""Retrieval keeps each query's ten best documents, as a slice of the ranking of all of them.

kind: view-pins-storage
edit: safe
holder: neighbours
says: clone
avoids: detach, empty_cache
mib: 80-130
"""

import sys

import torch

FIXED = "--fixed" in sys.argv
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def best_documents(count):
    ranking = torch.randperm(262144, device=DEVICE).flip(0)  # blamed
    return ranking[:count].clone() if FIXED else ranking[:count]  # blamed


neighbours = {}
for query in range(60):
    neighbours[f"query-{query}"] = best_documents(10)  # blamed
print(len(neighbours), "queries answered")
