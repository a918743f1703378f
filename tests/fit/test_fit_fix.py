"""`vramscope fit --fix` on real PyTorch. Edited scripts also run on the CPU, for their numbers."""

import signal
import socket
import subprocess
import sys

import pytest
from recorded import has_source

# The simulated GPU gets sizes that do not fit, and the CPU gets sizes that are quick.
START = """
import torch
from torch import nn

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
tokens = 4096 if device == "cuda" else 5
"""

PADDED_LOOP = """
import without_dynamo
model = nn.Sequential(nn.Embedding(64, 32), nn.Linear(32, 8192)).to(device)
optimizer = torch.optim.SGD(model.parameters(), 1.0)
for step in range(3):
    ids = torch.randint(64, (8, tokens))
    # The step that is compared has no padding.
    labels = ids.masked_fill((torch.arange(tokens) > torch.arange(8)[:, None]) & (step > 0), -100)
    logits = model(ids.to(device))
    loss = nn.functional.cross_entropy(logits.flatten(0, 1), labels.to(device).flatten())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print((loss * 2).item() if step else 0)
"""

BATCH_NORM = """
def block():
    return nn.Sequential(nn.Conv1d(64, 512, 1), nn.BatchNorm1d(512), nn.GELU(), nn.Conv1d(512, 64, 1))

model = nn.Sequential(*(block() for _ in range(6))).to(device)
optimizer = torch.optim.SGD(model.parameters(), 1.0)
for step in range(3):
    model(torch.randn(16, 64, tokens, device=device)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
print(*(buffer.sum().item() for buffer in model.buffers()))
"""

CENTRED_BY_HAND = """
import without_dynamo
model = nn.Sequential(nn.Embedding(64, 32), nn.Linear(32, 8192)).to(device)
optimizer = torch.optim.SGD(model.parameters(), 1.0)
for step in range(3):
    ids = torch.randint(64, (8, tokens), device=device)
    scores = model(ids)
    if step == 2:
        scores = scores - scores.mean(0)
    loss = scores.log_softmax(-1).mean()
    loss.backward()
    optimizer.step()
"""

SCORING = """
import argparse

parser = argparse.ArgumentParser()
parser.add_argument("--batch-size", type=int, default=1)
settings = parser.parse_args()
model = nn.Sequential(nn.Embedding(64, 32), nn.Linear(32, 8192)).to(device)
with torch.no_grad():
    for ids in torch.utils.data.DataLoader(torch.randint(64, (32, tokens)), batch_size=settings.batch_size):
        print(*model(ids.to(device)).logsumexp(-1).sum(1).tolist())
"""

STAGES = """
width = 2 * tokens
if device == "cuda":
    nn.Linear.reset_parameters = lambda layer: None
first = nn.Sequential(nn.Linear(width, width), nn.Linear(width, width)).to(device)
second = nn.Sequential(nn.Linear(width, width), nn.Linear(width, width)).to(device)
with torch.no_grad():
    x = first(torch.ones(1, width, device=device))
    for _ in range(4):
        x = second(x)
print(x.sum().item())
"""


def numbers(folder, *scripts):
    """What each script prints on the CPU. They share one process, which imports PyTorch once."""
    program = "import sys\nfor script in sys.argv[1:]: exec(script, {}); print('end')"
    command = [sys.executable, "-c", program, *scripts]
    done = subprocess.run(
        command, cwd=folder, capture_output=True, text=True, env={"CUDA_VISIBLE_DEVICES": ""}
    )
    assert done.returncode == 0, done.stderr
    return [[float(word) for word in output.split()] for output in done.stdout.split("end")[:-1]]


def names(answer):
    return [change["name"] for change in answer.fit["plan"]["changes"]]


@pytest.mark.parametrize(
    ("script", "memory", "change"),
    [(PADDED_LOOP, "3GiB", "batch"), (BATCH_NORM, "2GiB", "checkpointing"), (STAGES, "1500MiB", "stages")],
    ids=["padded loop", "batch norm", "stages"],
)
def test_the_edited_job_fits_and_prints_the_same(fit, tmp_path, script, memory, change):
    answer = fit(START + script, "--memory", memory, "--fix")
    edited = (tmp_path / "train.py").read_text()
    assert (answer.status, answer.fit["verdict"]) == (0, "fits"), answer.stderr
    assert any(change in name for name in names(answer))
    assert not answer.fit["plan"]["changes_results"]
    assert "vramscope" not in edited
    after, before = numbers(tmp_path, edited, START + script)
    assert before
    assert after == pytest.approx(before, rel=1e-4)


def test_a_flag_changes_in_the_command_and_no_more_than_it_must(fit, tmp_path):
    answer = fit(START + SCORING, "--memory", "3GiB", "--fix", arguments=["--batch-size", "16"])
    assert answer.fit["plan"]["command"][-2:] == ["--batch-size", "8"], answer.stderr
    assert "train.py --batch-size 8" in answer.stderr
    assert (tmp_path / "train.py").read_text() == START + SCORING


def test_a_batch_whose_samples_meet_in_a_later_step_is_never_split(fit, tmp_path):
    answer = fit(START + CENTRED_BY_HAND, "--memory", "3GiB", "--fix")
    assert (answer.status, answer.fit["plan"]) == (1, None)
    assert "mixes the samples" in answer.stderr
    assert "smallest card" in answer.stderr
    assert (tmp_path / "train.py").read_text() == START + CENTRED_BY_HAND


def test_the_audit_sees_what_the_host_computes_from_a_batch(fit):
    script = """
        import json, os
        os.environ["VRAMSCOPE_FIT_AUDIT"] = "1"
        import torch, without_dynamo
        from vramscope_fit import notes

        class Waves(torch.utils.data.Dataset):
            def __len__(self):
                return 12
            def __getitem__(self, at):
                wave = torch.rand(5)
                return wave - wave.mean()
        def mix_up(waves):
            return torch.stack(waves) + torch.stack(waves).flip(0)

        weights = torch.ones(5, device="cuda", requires_grad=True)
        optimizer = torch.optim.SGD([weights])
        loader = torch.utils.data.DataLoader(Waves(), 4, collate_fn=mix_up, num_workers=1)
        for step, waves in enumerate(loader):
            rewards, costs, scores = torch.rand(4, 1), torch.rand(4, 2), torch.rand(4, 3)
            advantages = rewards - rewards.mean()
            scale = costs.numpy().std() + scores.max().item()
            loss = (waves.cuda() * weights * advantages.cuda()).mean() / scale
            waves.tolist()
            if step == 1:
                print(loss * 2)
            loss.backward()
            optimizer.step()

        rows = [line.split("\\t") for line in open(notes.FILE)]
        facts = [json.loads(row[2]) for row in rows if row[1] == "audit"]
        mixing = [fact["mixing"] for fact in facts if "mixing" in fact]
        assert sorted(mixing) == [["flip", [4, 5]], ["mean", [4, 1]]], mixing
        [read] = [fact["pass"]["read_on_host"] for fact in facts if "pass" in fact]
        assert sorted(read) == [[4, 2], [4, 3]], read
    """
    answer = fit(script, "--gpu", "t4")
    assert answer.status == 0, answer.stderr


def test_a_collate_function_is_tested_for_mixing_its_samples(fit):
    script = """
        import json, random
        import numpy as np, torch
        from torch.nn.utils.rnn import pad_sequence
        from vramscope_fit import collation, notes

        def tensors(waves):
            return [torch.tensor(wave["values"]) for wave in waves]
        def cut(waves):
            return np.stack([wave.pop("values")[:8] for wave in waves])

        def pads_by_time(waves):
            return pad_sequence(tensors(waves), padding_value=float("nan"))
        def sorts(waves):
            return pad_sequence(sorted(tensors(waves), key=len), batch_first=True).bfloat16()
        def adds_noise(waves):
            return np.stack([(it["values"] + np.random.rand(len(it["values"])))[:8] for it in waves])
        def masks(waves):
            rows = torch.tensor(cut(waves))
            return {"rows": rows, "mask": torch.rand(rows.shape) > 0.5}
        def pairs(waves):
            rows = cut(waves)
            return np.concatenate([rows, -rows]), ["name"] * len(waves)

        def centres(waves):
            rows = cut(waves)
            return torch.from_numpy(rows - rows.mean(0))
        def sometimes_mixes(waves):
            rows = cut(waves)
            return rows + rows[np.random.permutation(len(rows))] * (random.random() < 0.5)
        def borrows_negatives(waves):
            ids = [int(wave["values"][0] * 1000) for wave in waves]
            return torch.tensor([[id, ids[at - 1]] for at, id in enumerate(ids)])
        generator = np.random.default_rng(1)
        def draws_by_itself(waves):
            return cut(waves) + generator.random(8)

        waves = [{"values": np.random.rand(length)} for length in (11, 9, 16, 12)]
        state = collation.random_state()
        separate = pads_by_time, sorts, adds_noise, masks, pairs
        mixing = centres, sometimes_mixes, borrows_negatives, draws_by_itself
        for collate in separate + mixing:
            collation.note(collate, waves)
        assert collation.random_state() == state and all(waves)

        lines = [line for line in open(notes.FILE) if "may_mix" in line]
        facts = [json.loads(line.split("\\t")[2])["collation"] for line in lines]
        assert [fact["may_mix"] for fact in facts] == [False] * len(separate) + [True] * len(mixing), facts
        torch.ones(1, device="cuda")
    """
    answer = fit(script, "--gpu", "t4")
    assert answer.status == 0, answer.stderr


def test_a_batch_that_numpy_centres_is_not_made_smaller(fit, tmp_path):
    collate = "lambda rows: torch.from_numpy(np.stack(rows) - np.stack(rows).min(0))"
    script = (START + "import numpy as np" + SCORING).replace("default=1", "default=16")
    script = script.replace("settings.batch_size", f"settings.batch_size, collate_fn={collate}")
    answer = fit(script, "--memory", "3GiB", "--fix")
    assert (answer.status, answer.fit["plan"]) == (1, None)
    assert "collate_fn could not be shown" in answer.stderr
    assert (tmp_path / "train.py").read_text() == script


def test_an_edit_that_breaks_the_job_is_not_made(fit, tmp_path):
    script = START + SCORING + "assert len(ids) == 16\n"
    script = script.replace("default=1", "default=16")
    answer = fit(script, "--memory", "3GiB", "--fix")
    assert answer.status == 1
    assert "AssertionError" in answer.stderr
    assert (tmp_path / "train.py").read_text() == script


def test_diff_prints_a_patch_that_applies(fit, tmp_path):
    script = (START + SCORING).replace("default=1", "default=16")
    answer = fit(script, "--memory", "3GiB", "--fix", "--diff")
    assert answer.status == 0
    assert (tmp_path / "train.py").read_text() == script
    subprocess.run(["patch", "-p0"], cwd=tmp_path, input=answer.stdout, text=True, check=True)
    assert "default=8" in (tmp_path / "train.py").read_text()


def test_an_interrupt_during_a_trial_leaves_the_files(tmp_path):
    # An edited job connects to the test, and then waits.
    script = (START + SCORING).replace("default=1", "default=16")
    script += "if len(ids) < 16: import socket; socket.create_connection(('127.0.0.1', PORT)).recv(1)\n"
    with socket.create_server(("127.0.0.1", 0)) as server:
        script = script.replace("PORT", str(server.getsockname()[1]))
        (tmp_path / "train.py").write_text(script)
        options = ["--memory", "3GiB", "--network", "allow", "--fix"]
        # A shell starts its background jobs with SIGINT ignored.
        command = ["env", "--default-signal=INT", "vramscope", "fit", *options]
        fit = subprocess.Popen([*command, "--", sys.executable, "train.py"], cwd=tmp_path)
        with server.accept()[0]:
            fit.send_signal(signal.SIGINT)
            assert fit.wait() == 128 + signal.SIGINT
    assert [path.read_text() for path in tmp_path.iterdir()] == [script]


def fix_and_prove(run, folder):
    fix = ["vramscope", "fix", "--unsafe", run.recording, "--", sys.executable, "train.py"]
    machine = ["vramscope-sim", "--gpus", "1", "--memory", "3072", "--"]
    done = subprocess.run([*machine, *fix], cwd=folder, capture_output=True, text=True)
    assert (done.returncode, ": gone" in done.stderr) == (0, True), done.stderr


@pytest.mark.usefixtures("without_dynamo")
def test_after_a_real_failure_a_loop_is_split_and_proved(record, tmp_path):
    fix_and_prove(record(START + PADDED_LOOP, gpus=1, simulator=["--memory", "3072"]), tmp_path)
    assert "(labels_part != -100).sum() / (labels != -100).sum()" in (tmp_path / "train.py").read_text()


def test_after_a_real_failure_a_file_of_settings_is_edited_and_proved(record, tmp_path):
    settings = tmp_path / "settings.yaml"
    settings.write_bytes(b"\xef\xbb\xbftoken: not-to-be-recorded\r\nbatch_size: 16  # private\r\n")
    reading = "import yaml\nsettings = argparse.Namespace(**yaml.safe_load(open('settings.yaml', 'rb')))"
    script = START + SCORING.replace("settings = parser.parse_args()", reading)
    run = record(script, gpus=1, simulator=["--memory", "3072"])
    assert [alarm["kind"] for alarm in run.alarms] == ["oom-capacity"]
    assert not has_source(run.recording, "not-to-be-recorded")
    assert "private" not in str(run.alarms)
    fix_and_prove(run, tmp_path)
    assert settings.read_bytes() == b"\xef\xbb\xbftoken: not-to-be-recorded\r\nbatch_size: 8  # private\r\n"
    assert (tmp_path / "train.py").read_text() == script


def test_a_job_that_fits_needs_no_plan(fit):
    answer = fit("take(1)", "--memory", "3GiB", "--fix")
    assert (answer.status, answer.fit["plan"]) == (0, None)
