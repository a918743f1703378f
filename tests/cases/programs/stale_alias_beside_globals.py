"""A resumed script drops its checkpoint, but a second name and a loop's variable still hold the weights.

The call of globals() comes before either exists. Neither is bound unless the script resumes.

kind: stale-reference
edit: safe
holder: weights|tensor
says: weights, tensor, None
mib: 60-70
"""

import io
import sys

import torch

FIXED = "--fixed" in sys.argv
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
RESUME = True
settings = [name for name in globals() if name.isupper()]

model = torch.nn.Sequential(*[torch.nn.Linear(2048, 2048, bias=False, device=DEVICE) for _ in range(4)])
file = io.BytesIO()
torch.save({"model": model.state_dict()}, file)
file.seek(0)
if RESUME:
    checkpoint = torch.load(file, map_location=DEVICE)  # blamed
    weights = checkpoint["model"]
    for tensor in weights.values():
        assert tensor.is_floating_point()
    model.load_state_dict(weights)
checkpoint = None
if FIXED:
    del weights, tensor
for _ in range(30):
    model(torch.ones(1, 2048, device=DEVICE)).sum().backward()
