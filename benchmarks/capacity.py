"""Makes five real models run out of GPU memory, follows the advice of vramscope, and measures the result.

    python benchmarks/capacity.py [MODEL...]

It needs a GPU with 64 GiB free, transformers, peft and torchvision. Each model is held to 12 GiB by a memory
fraction, so that all five run at once.
"""

import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

GIB = 1 << 30
ROOM = 12 * GIB
# The words by which each change is known in a fix.
ADVICE = {
    "chunked-loss": "16 chunks of tokens",
    "checkpointing": "gradient_checkpointing|checkpoint each",
    "attention": "attn_implementation",
    "mixed-precision": "autocast|bf16=True",
}


def train(model: Any, loss_of: Callable[[int], Any], batch: int, changes: dict[str, int]) -> None:
    import torch

    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(3):
        for _ in range(changes["parts"]):
            with torch.autocast("cuda", torch.bfloat16, enabled="mixed-precision" in changes):
                loss = loss_of(batch // changes["parts"])
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def chunked_loss(head: Any, hidden: Any, tokens: Any) -> Any:
    from torch.nn.functional import cross_entropy
    from torch.utils.checkpoint import checkpoint

    def piece(rows: Any, targets: Any) -> Any:
        return cross_entropy(head(rows).float(), targets)

    pieces = zip(hidden.flatten(0, 1).chunk(16), tokens.flatten().chunk(16), strict=True)
    return sum(checkpoint(piece, *pair, use_reentrant=False) for pair in pieces) / 16


def causal(config: Any) -> Any:
    import torch
    import transformers

    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def llama(changes: dict[str, int]) -> None:
    """A Llama with a vocabulary of 128,256, on 8 x 2,048 tokens"""
    import torch
    import transformers

    sizes = {
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "num_hidden_layers": 12,
        "num_attention_heads": 16,
    }
    model = causal(transformers.LlamaConfig(vocab_size=128256, use_cache=False, **sizes))
    if "checkpointing" in changes:
        model.gradient_checkpointing_enable()

    def loss_of(batch: int) -> Any:
        tokens = torch.randint(128256, (batch, 2048), device="cuda")
        if "chunked-loss" in changes:
            return chunked_loss(model.lm_head, model.model(tokens).last_hidden_state, tokens)
        return model(tokens, labels=tokens).loss

    train(model, loss_of, 8, changes)


def t5(changes: dict[str, int]) -> None:
    """T5-base, on 4 x 2,048 tokens"""
    import torch
    import transformers

    sizes = {"d_model": 768, "d_ff": 3072, "num_layers": 12, "num_heads": 12, "decoder_start_token_id": 0}
    with torch.device("cuda"):
        model = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes))
    if "checkpointing" in changes:
        model.gradient_checkpointing_enable()
    if "attention" in changes:
        model.set_attn_implementation("sdpa")

    def loss_of(batch: int) -> Any:
        tokens = torch.randint(32000, (batch, 2048), device="cuda")
        return model(tokens, labels=tokens[:, :128].contiguous()).loss

    train(model, loss_of, 4, changes)


def resnet(changes: dict[str, int]) -> None:
    """ResNet-50, on 256 pictures"""
    import functools

    import torch
    import torchvision
    from torch.utils.checkpoint import checkpoint

    model = torchvision.models.resnet50().cuda()
    for block in model.modules():
        if "checkpointing" in changes and isinstance(block, torchvision.models.resnet.Bottleneck):
            block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)

    def loss_of(batch: int) -> Any:
        classes = torch.randint(1000, (batch,), device="cuda")
        return torch.nn.functional.cross_entropy(
            model(torch.randn(batch, 3, 224, 224, device="cuda")), classes
        )

    train(model, loss_of, 256, changes)


def lora(changes: dict[str, int]) -> None:
    """LoRA on a 0.5B Qwen2 under Trainer, on 8 x 1,024 tokens"""
    import peft
    import torch
    import transformers

    sizes = {
        "hidden_size": 896,
        "intermediate_size": 4864,
        "num_hidden_layers": 24,
        "num_attention_heads": 14,
    }
    base = causal(transformers.Qwen2Config(num_key_value_heads=2, tie_word_embeddings=True, **sizes))
    model = peft.get_peft_model(
        base, peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
    )

    class Chunking(transformers.Trainer):
        def compute_loss(self, model: Any, inputs: Any, **_: Any) -> Any:
            with torch.autocast("cuda", torch.bfloat16):
                hidden = base.model(inputs["input_ids"]).last_hidden_state
                return chunked_loss(base.lm_head, hidden, inputs["labels"])

    rows = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(151936, (32, 1024))]
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=8 // changes["parts"],
            gradient_accumulation_steps=changes["parts"],
            gradient_checkpointing="checkpointing" in changes,
            bf16=True,
            max_steps=3,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        trainer = Chunking if "chunked-loss" in changes else transformers.Trainer
        trainer(model, arguments, train_dataset=rows).train()


def generate(changes: dict[str, int]) -> None:
    """`generate` with a 1B Llama, from 96 x 2,048 tokens"""
    import torch
    import transformers

    sizes = {
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
    }
    config = transformers.LlamaConfig(
        vocab_size=128256, num_key_value_heads=8, tie_word_embeddings=True, **sizes
    )
    model = causal(config).eval()
    for prompts in torch.randint(3, 128256, (96, 2048), device="cuda").chunk(changes["parts"]):
        model.generate(prompts, min_new_tokens=16, max_new_tokens=16, do_sample=False, pad_token_id=0)


MODELS = {model.__name__: model for model in [llama, t5, resnet, lora, generate]}


def job(name: str, changes: dict[str, int]) -> None:
    import torch

    torch.cuda.set_per_process_memory_fraction(ROOM / torch.cuda.mem_get_info()[1])
    MODELS[name](changes)
    print("peak", torch.cuda.max_memory_allocated())


def changes_in(how: str) -> dict[str, int]:
    changes = {name: 1 for name, words in ADVICE.items() if re.search(words, how)}
    parts = re.search(r"1/(\d+) of|accumulation_steps=(\d+)|(\d+) times|half|twice", how)
    changes["parts"] = int(parts[1] or parts[2] or parts[3] or 2) if parts else 1
    return changes


def trial(name: str) -> str:
    command = [sys.executable, __file__, "--job", name]
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        recorder = ["vramscope", "run", "--output", f"capacity-{name}", "--json", str(report), "--"]
        subprocess.run([*recorder, *command, '{"parts": 1}'], capture_output=True, check=False)
        verdict = json.loads(report.read_text())
    finding = verdict["findings"][0]
    cure = next(use["cure"] for process in verdict["processes"] for use in process["devices"] if use["cure"])
    changes, predicted = changes_in(cure["how"]), cure["peak_allocated_bytes"] / GIB
    done = subprocess.run([*command, json.dumps(changes)], capture_output=True, text=True, check=False)
    peak = re.search(r"^peak (\d+)$", done.stdout, re.M)
    measured = f"{int(peak[1]) / GIB:.2f} GiB" if peak else f"failed: {done.stderr[-400:]}"
    return (
        f"{MODELS[name].__doc__}\n  {finding['summary']}\n  {finding['fix']}\n"
        f"  with {changes}: predicted {predicted:.2f} GiB, measured {measured}"
    )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--job"]:
        job(sys.argv[2], json.loads(sys.argv[3]))
    else:
        with ThreadPoolExecutor(len(MODELS)) as pool:
            for result in pool.map(trial, sys.argv[1:] or MODELS):
                print(result, flush=True)
