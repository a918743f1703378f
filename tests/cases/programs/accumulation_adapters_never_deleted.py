"""A server adds a LoRA adapter for each customer, and never deletes one.

kind: tensor-accumulation
says: delete_adapter
mib: 60-110
"""

import sys

import torch
from peft import LoraConfig, get_peft_model

FIXED = "--fixed" in sys.argv
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

config = LoraConfig(r=512, target_modules=["0", "1"])
base = torch.nn.Sequential(torch.nn.Linear(1024, 1024), torch.nn.Linear(1024, 1024))
model = get_peft_model(base.to(DEVICE), config)
for customer in range(10):
    model.add_adapter(f"customer{customer}", config)  # blamed
    model.set_adapter(f"customer{customer}")
    with torch.no_grad():
        model(torch.randn(4, 1024, device=DEVICE))
    if FIXED:
        model.set_adapter("default")
        model.delete_adapter(f"customer{customer}")
