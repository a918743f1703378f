"""Predictions are held against the same job, run again with the change made, on a simulated GPU."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

MIB = 1 << 20
CONTEXT = 520
MODELS = Path(__file__).with_name("models.py")
EXAMPLES = Path(__file__).parents[2] / "examples"
ENVIRONMENT = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
TWO_RANKS = [Path(__file__).with_name("two_ranks.py")]


def measure(job, *changes, launcher=()):
    command = ["vramscope-sim", "--gpus", "2", "--", sys.executable, *launcher, MODELS, job, *changes]
    done = subprocess.run(command, capture_output=True, text=True, env=ENVIRONMENT)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def predictions(use):
    return {remedy["name"]: remedy["peak_allocated_bytes"] for remedy in use["remedies"]}


def uses_by_pid(run):
    return {
        p["pid"]: use for p in run.report["processes"] for use in p["devices"] if use["device"] == "gpu:0"
    }


def on_card(record, job, mebibytes):
    return record(job, gpus=1, simulator=[f"--memory={mebibytes + CONTEXT}"], env=ENVIRONMENT)


@pytest.fixture(scope="module")
def language_peaks():
    changes = ["half-batch", "activation-checkpointing", "efficient-attention", "chunked-loss"]
    return measure("Language", "", *changes, "half-precision", "mixed-precision")


def test_a_healthy_job_has_its_parts_and_the_peak_of_each_remedy(record, language_peaks):
    run = on_card(record, [sys.executable, MODELS, "Language"], 15000)
    use = run.use("gpu:0")
    assert not run.alarms
    assert use["needs_allocated_bytes"] == use["peak_allocated_bytes"]
    assert sum(part["bytes"] for part in use["peak_parts"]) == use["peak_allocated_bytes"]
    named = {(p["module"], p["operation"], p["name"], p["shape"], p["count"]) for p in use["peak_parts"]}
    assert ("layers.*", "softmax", "attention matrices", "float32[24, 4, 512, 512]", 10) in named
    assert ("layers.*.up", "linear", None, "float32[12288, 1536]", 10) in named
    assert ("Language", "cross_entropy backward", "logits", "float32[12288, 5000]", 2) in named
    worthwhile = {name: peak for name, peak in language_peaks.items() if peak < 0.95 * language_peaks[""]}
    predicted = predictions(use)
    assert predicted.pop("offload-activations") < language_peaks["half-batch"]
    assert predicted == pytest.approx(worthwhile, rel=0.05)
    kept = [not remedy["changes_results"] for remedy in use["remedies"]]
    assert kept == sorted(kept, reverse=True)
    command = ["vramscope", "report", run.recording, "--remedies"]
    shown = subprocess.run(command, capture_output=True, text=True).stdout
    halved = round(predictions(use)["half-batch"] / MIB)
    assert re.search(rf"{halved} MiB +1\.\d\dx time  run half the batch", shown)
    assert "10 x float32[24, 4, 512, 512] from softmax in layers.*" in shown
    assert "half the batch" not in run.stderr


@pytest.mark.parametrize("share", [0.3, 0.93], ids=["in the forward pass", "in the backward pass"])
def test_the_need_is_projected_from_a_first_step_that_dies(record, language_peaks, share):
    true_peak = language_peaks[""]
    run = on_card(record, [sys.executable, MODELS, "Language"], int(share * true_peak) // MIB)
    use, (finding,) = run.use("gpu:0"), run.alarms
    assert finding["kind"] == "oom-capacity"
    assert any("projection" in detail for detail in finding["details"])
    assert use["needs_allocated_bytes"] == pytest.approx(true_peak, rel=0.05)
    for name in ["half-batch", "activation-checkpointing", "efficient-attention"]:
        assert predictions(use)[name] == pytest.approx(language_peaks[name], rel=0.1), name
    assert "expandable" not in finding["fix"]


def test_the_cure_fits_where_no_listed_remedy_is_enough(record):
    run = on_card(record, [sys.executable, MODELS, "Language"], 520)
    (finding,), cure = run.alarms, run.use("gpu:0")["cure"]
    assert finding["fix"].startswith(cure["how"])
    parts = re.findall(r"over (\d+) backward", cure["how"])
    changes = re.sub(r"\w+-batch", f"batch/{''.join(parts)}", cure["name"])
    for count in re.findall(r"checkpoint the first (\d*)", cure["how"]):
        changes = changes.replace("activation-checkpointing", f"checkpoint:{count or 1}")
    (true_peak,) = measure("Language", changes).values()
    assert true_peak < finding["figures"]["reserved_bytes"]
    # It died inside its first block, so the projection had no whole one to copy.
    assert cure["need"]["basis"] == "incomplete"
    assert cure["peak_allocated_bytes"] == pytest.approx(true_peak, rel=0.2)


def test_a_peak_in_the_optimizer_gets_no_advice_about_activations(record):
    peaks = measure("Wide", "", "fused-optimizer", "half-precision")
    run = on_card(record, [sys.executable, MODELS, "Wide"], int(0.6 * peaks.pop("")) // MIB)
    predicted = predictions(run.use("gpu:0"))
    assert predicted.pop("smaller-optimizer") < peaks["fused-optimizer"]
    assert predicted.pop("offload-optimizer") < peaks["fused-optimizer"]
    assert predicted == pytest.approx(peaks, rel=0.02)
    assert "end of step 1" not in run.stderr


def test_the_other_remedies_give_the_peak_that_was_predicted(record):
    # Each job runs in a process of its own, and all of them share one import of PyTorch.
    script = f"""
        import json, multiprocessing, sys
        sys.path.append({str(MODELS.parent)!r})
        import models
        cases = {{
            "clear-gradients": models.Late, "freeze": models.Late,
            "cast-once": models.Recurrent, "chunked-broadcast": models.Pairs,
        }}
        pids = {{}}
        for job in set(cases.values()):
            process = multiprocessing.get_context("fork").Process(target=models.peak, args=(job, ""))
            process.start()
            process.join()
            pids[job] = process.pid
        print(json.dumps([(change, pids[job], models.peak(job, change)) for change, job in cases.items()]))
    """
    run = on_card(record, script, 15000)
    predicted, measured = {}, {}
    for change, pid, true_peak in json.loads(run.stdout):
        predicted[change], measured[change] = predictions(uses_by_pid(run)[pid])[change], true_peak
    assert predicted == pytest.approx(measured, rel=0.1)


def test_the_need_is_projected_over_stages_and_through_a_compiled_model(record):
    script = f"""
        import json, multiprocessing, sys, torch
        sys.path.append({str(MODELS.parent)!r})
        import models

        def die(job):
            torch.cuda.set_per_process_memory_fraction(0.06)
            try:
                models.peak(job, "")
            finally:
                # As Lightning does, and any handler that saves a checkpoint.
                copies = [torch.zeros(1 << 14) for _ in range(300)]

        def compiled(changes):
            return torch.compile(models.Late(changes), backend="aot_eager")

        pids = []
        for target, *arguments in (models.peak, models.Averaged, ""), (die, models.Averaged), (die, compiled):
            process = multiprocessing.get_context("fork").Process(target=target, args=arguments)
            process.start()
            process.join()
            pids.append(process.pid)
        print(json.dumps([pids, models.peak(models.Averaged, "activation-checkpointing")]))
        sys.exit(1)
    """
    run = on_card(record, script, 15000)
    pids, checkpointed = json.loads(run.stdout)
    uses = uses_by_pid(run)
    whole, died, compiled = (uses[pid] for pid in pids)
    assert died["needs_allocated_bytes"] == pytest.approx(whole["peak_allocated_bytes"], rel=0.05)
    assert predictions(whole)["activation-checkpointing"] == pytest.approx(checkpointed, rel=0.05)
    assert "checkpoint each Stage:" in " ".join(remedy["how"] for remedy in whole["remedies"])
    # The weights, their gradients, AdamW's two moments and its temporaries.
    assert compiled["needs_allocated_bytes"] > 5 * 512 * MIB


def test_a_first_step_that_dies_in_a_gradient_penalty_or_a_mixed_loss_is_projected(record):
    script = """
        import json, multiprocessing, torch
        from torch import nn

        def adversarial():
            maker, critic = nn.Linear(1024, 1 << 17).cuda(), nn.Linear(1 << 17, 512).cuda()
            optimizers = [torch.optim.Adam(network.parameters()) for network in (maker, critic)]
            for _ in range(2):
                noise = torch.stack([torch.zeros(1024) for _ in range(64)]).cuda()
                score = critic(fake := maker(noise)).tanh().sum()
                (slope,) = torch.autograd.grad(score, fake, create_graph=True)
                (score + slope.norm()).backward()
                for optimizer in optimizers:
                    optimizer.step()
                    optimizer.zero_grad()

        def mixed():
            head, rows = nn.Linear(16, 1 << 15).cuda(), torch.zeros(4096, 16, device="cuda")
            with torch.autocast("cuda", torch.bfloat16):
                loss = nn.functional.cross_entropy(logits := head(rows), rows[:, 0].long())
            loss.backward()

        def within(job, mebibytes):
            torch.cuda.set_per_process_memory_fraction(mebibytes / 15520)
            job()

        pids = []
        for arguments in (adversarial, 15000), (adversarial, 1150), (mixed, 15000), (mixed, 800):
            process = multiprocessing.get_context("fork").Process(target=within, args=arguments)
            process.start()
            process.join()
            pids.append(process.pid)
        print(json.dumps(pids))
        raise SystemExit(1)
    """
    run = on_card(record, script, 15000)
    uses = uses_by_pid(run)
    pids = json.loads(run.stdout)
    for whole, died in zip(pids[::2], pids[1::2], strict=True):
        true_peak = uses[whole]["peak_allocated_bytes"]
        assert uses[died]["peak_allocated_bytes"] < 0.6 * true_peak
        # A projection lets go of each saved tensor a little late, which shows where there are so few.
        assert 0.9 < uses[died]["needs_allocated_bytes"] / true_peak < 1.2
    assert re.findall(r"ran out of memory in step (\d+)", run.stderr) == ["1"]
    assert "Nothing leaks" not in run.stderr


def test_the_guides_ddp_case_is_predicted_and_gets_its_one_line_cure(record, tmp_path):
    def run(program, mebibytes, launcher=TWO_RANKS):
        (tmp_path / "train.py").write_text(program)
        job = [sys.executable, *launcher, "train.py"]
        return record(job, gpus=2, simulator=[f"--memory={mebibytes}"], env=ENVIRONMENT)

    program = (EXAMPLES / "ddp_second_step.py").read_text()
    clear, step = "    optimizer.zero_grad()\n", "    optimizer.step()\n"
    failed, whole = run(program, 16384, TORCHRUN), run(program, 32768)
    cured = run(program.replace(clear, "").replace(step, step + clear), 16384)
    assert (failed.status, whole.status, cured.status) == (1, 0, 0)

    (finding,) = failed.alarms
    rank = int(finding["device"].removeprefix("gpu:"))
    use, true, true_when_cured = (it.use(f"gpu:{rank}", f"rank {rank}") for it in (failed, whole, cured))
    assert finding["need"] == use["need"]
    assert use["need"]["tensor_bytes"] == pytest.approx(true["peak_allocated_bytes"], rel=0.03)
    assert use["cure"]["name"] == "clear-gradients"
    assert use["cure"]["peak_allocated_bytes"] == pytest.approx(
        true_when_cured["peak_allocated_bytes"], rel=0.03
    )

    verdict = failed.stderr[failed.stderr.index("error[oom-capacity]") :]
    assert len(verdict.splitlines()) <= 20, verdict
    assert f"needs about {use['need']['bytes'] / 2**30:.2f} GiB" in verdict
    assert "fix: move `optimizer.zero_grad()` to just after optimizer.step()" in verdict
    assert str(tmp_path) not in verdict.partition("recorded in")[0]
    # The command that the verdict gives for the other changes works as it stands.
    command = re.search(r"`(vramscope report .* --remedies)`", verdict)[1]
    assert "gradient_as_bucket_view" in subprocess.check_output(command, shell=True, text=True, cwd=tmp_path)


def test_remedies_for_several_ranks(record):
    run = record([sys.executable, *TWO_RANKS, MODELS, "Narrow"], gpus=2, env=ENVIRONMENT)
    predicted = predictions(run.use("gpu:0", "rank 0"))
    peaks = measure("Narrow", "bucket-view", "shard-optimizer", launcher=TWO_RANKS)
    assert {name: predicted[name] for name in peaks} == pytest.approx(peaks, rel=0.05)
    assert predicted["shard-model"] < predicted["shard-optimizer"]


MISTAKES = {
    "attention weights": (
        """
        layers = nn.ModuleList(nn.MultiheadAttention(64, 8, batch_first=True) for _ in range(6)).cuda()
        x = torch.zeros(2, 2048, 64, device="cuda")
        for layer in layers:
            x = x + layer(x, x, x)[0]
        x.sum().backward()
        """,
        "need_weights is on",
        "need_weights=False",
    ),
    "casts in a loop": (
        """
        cell, x = nn.Linear(4096, 4096).cuda(), torch.zeros(4, 4096, device="cuda")
        with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
            for _ in range(100):
                x = cell(x).tanh()
        x.sum().backward()
        """,
        "cast again on every call",
        "cache_enabled=True",
    ),
    "upcast weights": (
        """
        kind = {"device": "cuda", "dtype": torch.bfloat16}
        nn.Sequential(*(nn.Linear(4096, 4096, **kind) for _ in range(20))).float()
        """,
        "train.py:5 upcasts half-precision weights",
        "leave the weights",
    ),
    "broadcast": (
        """
        points = torch.zeros(1700, 64, device="cuda")
        distances = (points[:, None] - points[None]).pow(2).sum(-1)
        """,
        "sub broadcasts its inputs to [1700, 1700, 64]",
        "chunks",
    ),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_is_named(record, mistake):
    body, cause, cure = MISTAKES[mistake]
    (finding,) = on_card(record, "\n        import torch\n        from torch import nn" + body, 1000).alarms
    assert cause in finding["summary"]
    assert cure in finding["fix"]


FRAGMENTS = """
    import sys, torch
    streams = [torch.cuda.Stream() for _ in range(int(sys.argv[1]))]
    for turn in range(24):
        with torch.cuda.stream(streams[turn % len(streams)]):
            torch.empty((200 + 2 * turn) << 20, dtype=torch.uint8, device="cuda")
"""


@pytest.mark.parametrize(
    ("streams", "settings", "advice"),
    [
        ("1", {}, "set PYTORCH_ALLOC_CONF=expandable_segments:True"),
        (
            "1",
            {"PYTORCH_CUDA_ALLOC_CONF": "pinned_num_register_threads:2"},
            "True to PYTORCH_CUDA_ALLOC_CONF",
        ),
        ("24", {"PYTORCH_ALLOC_CONF": "expandable_segments:True"}, "split among 24 CUDA streams"),
    ],
)
def test_advice_on_fragmentation_fits_the_allocators_settings(record, streams, settings, advice):
    (finding,) = record(FRAGMENTS, streams, gpus=1, env={**ENVIRONMENT, **settings}).alarms
    assert finding["kind"] == "fragmentation"
    assert advice in finding["fix"]


def test_a_private_mapping_of_a_file_is_not_shared_memory(record):
    script = """
        import torch
        torch.save(torch.zeros(8 << 20), "weights.pt")
        mapped = torch.load("weights.pt", mmap=True)
        shared = torch.zeros(1 << 20).share_memory_()
    """
    assert record(script).use("cpu")["peak_shared_bytes"] == 4 * MIB


def test_fsdp_around_the_whole_model_is_told_to_wrap_each_block(record):
    script = """
        import multiprocessing, torch, torch._dynamo
        from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard, wrap
        from torch.testing._internal.distributed.fake_pg import FakeStore
        block = lambda: torch.nn.Sequential(torch.nn.Linear(2048, 2048), torch.nn.Tanh())

        class Stack(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.blocks = torch.nn.ModuleList(block() for _ in range(24))

            def forward(self, x):
                for block in self.blocks:
                    x = block(x)
                return x.sum()

        def train(kind, wrapped):
            torch.distributed.init_process_group("fake", rank=0, world_size=8, store=FakeStore())
            mesh = torch.distributed.init_device_mesh("cuda", (8,))
            with torch.device("meta"):
                model = Stack()
            blocks = [*model.blocks][:wrapped]
            if kind is fully_shard:
                for part in [*blocks, model]:
                    fully_shard(part, mesh=mesh)
                model.to_empty(device="cuda")
            else:
                policy = wrap.CustomPolicy(blocks.__contains__)
                model = FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=0)
            optimizer = torch.optim.AdamW(model.parameters())
            for _ in range(3):
                model(torch.zeros(8, 2048, device="cuda")).backward()
                optimizer.step()
                optimizer.zero_grad()

        for kind in fully_shard, FullyShardedDataParallel:
            for wrapped in 0, 24:
                process = multiprocessing.get_context("fork").Process(target=train, args=(kind, wrapped))
                process.start()
                process.join()
                print(process.pid)
    """
    run = record(script, gpus=1)
    uses = [uses_by_pid(run)[int(pid)] for pid in run.stdout.split()]
    assert len(uses) == 4
    for whole, each in zip(uses[::2], uses[1::2], strict=True):
        assert "gathered shards" in [part["name"] for part in whole["peak_parts"]]
        assert predictions(whole)["shard-model"] == pytest.approx(each["peak_allocated_bytes"], rel=0.25)
        assert "shard-model" not in predictions(each)
