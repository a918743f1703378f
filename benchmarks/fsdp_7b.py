"""An endless fine-tune of a 7B Llama under FSDP, to time `vramscope fit` on a large job.

vramscope fit --gpu a100-40gb --gpus 8 -- torchrun --standalone --nproc-per-node 8 benchmarks/fsdp_7b.py
"""

import os

import torch
import transformers
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
torch.distributed.init_process_group("nccl")
with torch.device("meta"):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(use_cache=False))
model.gradient_checkpointing_enable()
for part in [*model.model.layers, model]:
    fully_shard(part, mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16))
model.to_empty(device="cuda")
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

while True:
    tokens = torch.randint(32000, (2, 2048), device="cuda")
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
