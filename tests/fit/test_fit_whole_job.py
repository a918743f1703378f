"""`fit` skips what repeats, reaches what comes late, and says what it could not reach."""

import re
import subprocess
import sys
import textwrap

import pytest

GIB = 1 << 30

TRAINING = """
import torch, without_dynamo
weights = torch.ones(64, 64, device="cuda", requires_grad=True)
optimizer = torch.optim.SGD([weights])
ran = 0

def train(rows=64):
    globals()["ran"] = ran + 1
    loss = (torch.ones(rows, 1 << 12, device="cuda").sum() * weights).sum()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss

def take(gib):
    torch.empty(gib << 30, dtype=torch.uint8, device="cuda")
"""


INSTALLED_CALLBACK = """
import torch

class Averager:
    steps = 0
    def update(self, weights):
        self.steps += 1
        if self.steps == 5000:
            self.average, self.began_at = weights.clone(), self.steps

class Plateau:
    def update(self, loss, weights):
        if loss < 0.01:  # unreached
            self.average = weights.clone()
"""

INSTALLED_LOOP = """
from averaging import Averager

class Trainer:
    step = 0
    def train(self, optimizer, weights, steps):
        while self.step < steps:
            self.step += 1
            weights.sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return self.step
"""


def training(script):
    return TRAINING + textwrap.dedent(script)


def marked_lines(script, mark="# unreached"):
    return [number for number, line in enumerate(script.split("\n"), 1) if mark in line]


def test_loops_are_moved_on_to_whatever_is_new(fit, tmp_path):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages/averaging.py").write_text(INSTALLED_CALLBACK)
    (tmp_path / "site-packages/installed.py").write_text(INSTALLED_LOOP)
    script = training("""
        import os, random, sys, time
        sys.path.append(os.path.abspath("site-packages"))
        import installed

        # A T4 has kernels of its own for these.
        torch.randn(2, 160_000, device="cuda").topk(2000)
        heads = torch.empty(2, 4, 512, 64, device="cuda", dtype=torch.half, requires_grad=True)
        torch.nn.functional.scaled_dot_product_attention(heads, heads, heads).sum().backward()

        seen = []
        def maybe_evaluate(step):
            if step % 5000 == 0 and step > 20_000:
                seen.append(step)
        for step in range(1_000_000):
            loss = train()
            maybe_evaluate(step)
            if step % 100 == 0:
                print(loss.item())
        assert (seen[0], seen[-1], step) == (25_000, 995_000, 999_999), seen

        seen, steps = [], 0
        for epoch in range(100):
            for batch in range(700):
                train()
                steps += 1
                if steps == 31_234:
                    seen.append((epoch, batch))
            if epoch in (60, 80):
                seen.append(epoch)
        assert (seen, steps) == ([(44, 433), 60, 80], 70_000), (seen, steps)

        seen, steps = [], 0
        while steps < 50_000:
            if steps and not steps % 40_000:
                seen.append(steps)
            train()
            steps += 1
        assert (seen, steps) == ([40_000], 50_000), (seen, steps)

        seen, settings = [], {"__builtins__": {"range": range}, "train": train}
        for step in range(10_000):
            train()
            exec("if step == 7000: seen.append(step)")
        exec(compile("for step in range(10**6): train()", "settings.py", "exec"), settings)
        assert (seen, settings["step"]) == ([7000], 999_999), seen

        seen = set()
        for step in range(40_000):
            train()
            seen.add([8, 16, 64, 32][step // 10_000])
        assert 64 in seen

        rows = [torch.ones(500 if at == 2900 else 10 + at % 7) for at in range(3000)]
        for batches in torch.utils.data.DataLoader(rows), rows:
            seen = []
            for at, batch in enumerate(batches):
                train(batch.numel())
                seen.append(batch.numel())
            assert (max(seen), at) == (500, 2999), (seen, at)
        seen = []
        for start in range(0, 3000, 4):
            train(longest := max(map(len, rows[start : start + 4])))
            seen.append(longest)
        assert max(seen) == 500, seen

        def look_up():
            at = random.randrange(3000)
            return len(rows[at]) + labels[at]
        labels = list(range(3000))
        draws = {
            500: lambda: len(random.choice(rows)),
            500 + 2900: look_up,
            4096: lambda: random.choices([128, 4096], [1e6, 1])[0],
            900: lambda: random.randint(100, 900),
        }
        for largest, draw in draws.items():
            seen = []
            for step in range(20_000):
                train(size := draw())
                seen.append(size)
            assert max(seen) >= largest, seen

        seen = []
        for step, batch in enumerate(torch.utils.data.DataLoader(rows)):
            train()
            if step == 1000:
                seen.append(batch.numel())
        assert seen == [500], seen

        class Texts(torch.utils.data.Dataset):
            def __len__(self):
                return 40_000
            def __getitem__(self, at):
                return torch.ones(500 if at // 2 == 15_000 else 10)
        pad = lambda texts: torch.nn.utils.rnn.pad_sequence(texts, batch_first=True)
        for collate in pad, None:
            seen = []
            for batch in torch.utils.data.DataLoader(Texts(), 2, collate_fn=collate):
                train()
                seen.append(batch.numel())
            assert max(seen) == 1000, seen

        class Layer(torch.nn.Module):
            calls = 0
            def forward(self):
                self.calls += 1
                if self.calls == 7000:
                    seen.append(self)
        seen, layers, averager = [], [Layer(), Layer()], installed.Averager()
        for step in range(10_000):
            train()
            averager.update(weights)
            for layer in layers:
                layer()
        assert (seen, averager.began_at, averager.steps) == (layers, 5000, 10_000)
        assert installed.Trainer().train(optimizer, weights, 10**6) == 10**6

        seen, schedule = [], torch.optim.lr_scheduler.StepLR(optimizer, 10)
        for step in range(10_000):
            train()
            schedule.step()
            if schedule.last_epoch == 5000:
                seen.append(step)
        assert seen == [4999], seen

        scores, queue, recent, history = [], [], [], []
        for step in range(100_000):
            loss = train()
            scores.append(torch.ones(3))
            queue.append(torch.empty(1 << 18, device="cuda"))
            if len(queue) > 1000:
                queue.pop(0)
            recent.append(step)
            if step % 700 == 0:
                assert len(recent) <= 700
                recent = []
            if step % 10 == 0:
                history.append(loss.detach())
        assert (len(scores), len(queue)) == (100_000, 1000), (len(scores), len(queue))
        del queue

        kept = []
        for step in range(2000):  # leaks
            train()
            # The batch varies by far more than a step leaks.
            batch = torch.empty(random.randint(1, 11), 1 << 22, device="cuda")
            kept.append(torch.empty(1 << 18, device="cuda"))
        del kept, batch

        while train().item() > 0.01:
            pass
        deadline = time.time() + 3600
        while time.time() < deadline:
            train()
        assert ran < 1240, ran

        features, tokens = [], torch.ones(1, 1000, device="cuda")
        for batch in torch.utils.data.DataLoader(torch.ones(300, 4)):
            features.append(batch.cuda().cpu())
        for _ in range(300):
            tokens = torch.cat([tokens, tokens[:, :1]], 1)
            tokens.expand(1 << 18, -1).sin()
        assert (len(features), tokens.numel()) == (300, 1300)

        layers = [torch.nn.Identity() for _ in range(300)]
        for layer in layers:
            layer.output = weights * 2
        assert all(hasattr(layer, "output") for layer in layers)
        assert (__name__, __spec__) == ("__main__", None)
    """)
    answer = fit(script, "--gpu", "t4")
    assert (answer.status, answer.fit["ending"], answer.fit["unreached"]) == (0, "finished", []), (
        answer.stderr
    )
    assert "starting again" not in answer.stderr
    assert "made up" not in answer.stderr
    [leak] = marked_lines(script, "# leaks")
    assert re.search(rf"train.py:{leak} adds 19\d\d MiB", " ".join(answer.report["notices"]))


def test_what_could_raise_the_peak_and_was_not_reached_is_unproven(fit, tmp_path):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages/averaging.py").write_text(INSTALLED_CALLBACK)
    script = training("""
        import itertools, os, sys
        sys.path.append(os.path.abspath("site-packages"))
        import averaging

        best, patience = float("inf"), 3
        for epoch in range(10):
            if epoch == 8:  # unreached
                take(20)
            loss = train().item()
            if loss < 0.01:  # unreached
                take(20)
            if loss > 100:
                print("diverged")
            best, patience = (loss, 3) if loss < best else (best, patience - 1)
            if not patience:
                break

        steps = itertools.count()
        for step in range(10_000):
            train()
            if next(steps) == 5000:  # unreached
                take(20)

        durations = (weights @ weights).detach()[0].exp().round().long()
        weights.repeat_interleave(durations, 0)  # unreached
        frames = durations.sum().item()
        torch.zeros(frames, device="cuda")  # unreached
        torch.zeros((weights @ weights > 0).sum().item(), device="cuda")

        def export(loss, version):
            if version == 1:
                take(20)
        history, plateau = [], averaging.Plateau()
        for epoch in range(5):
            history.append(float(train()))
            if sum(history) > 100:  # unreached
                take(20)
            plateau.update(history[-1], weights)
            export(None, 0)
        checkpoint, is_resuming, start = {"history": history}, False, 0
        if is_resuming:
            start = checkpoint["start"]
        if start > 0:
            take(20)
        def convert():
            version = train().item()
        convert()

        for step in range(3):
            if train().item() < 1:  # unreached
                continue
            take(20)

        for epoch in range(10):
            take(epoch * 2)
            if train().item() < 1:  # unreached
                break

        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
        for epoch in range(3):
            plateau.step(train().item())
            if optimizer.param_groups[0]["lr"] < 1e-9:  # unreached
                take(20)

        class Stream(torch.utils.data.IterableDataset):
            def __init__(self, later_length):
                self.later_length = later_length
            def __iter__(self):
                for at in range(10**4):
                    yield torch.empty(1 << 22 if at < 5000 else self.later_length, dtype=torch.uint8)
        for batch in torch.utils.data.DataLoader(Stream(1 << 22), 2):  # alike
            train()
        for batch in torch.utils.data.DataLoader(Stream(1 << 23), 2):  # unreached
            train()

        skipped = torch.optim.Adam([weights])  # unreached
        exec("if loss < 0.01: take(20)")
    """)
    answer = fit(script, "--gpu", "t4")
    assert (answer.status, answer.fit["verdict"]) == (1, "unproven"), answer.stderr
    [in_text] = [it for it in answer.fit["unreached"] if it["file"].startswith("<")]
    assert in_text["file"] == f"<text 1, from train.py:{marked_lines(script, 'exec(')[0]}>"
    lines = [it["line"] for it in answer.fit["unreached"] if it != in_text]
    assert lines == marked_lines(INSTALLED_CALLBACK) + marked_lines(script)
    [alike] = marked_lines(script, "# alike")
    assert f"train.py:{alike} is taken to keep its size" in " ".join(answer.report["notices"])
    assert f"train.py:{marked_lines(script)[0]}: a made-up value" in answer.stderr


def test_what_made_up_values_decide_is_tried_at_its_worst(fit):
    script = training("""
        import random
        class Experts(torch.nn.Module):
            def forward(self, scores):
                chosen = scores.topk(2).indices
                for expert in range(16):
                    tokens = (chosen == expert).nonzero()
                    torch.empty(len(tokens), 1 << 20, device="cuda")
        Experts()(torch.empty(1024, 16, device="cuda"))

        best, patience = float("inf"), 3
        for epoch in range(1000):
            loss = train().item()
            if loss < 0.01:
                if loss < 0.001:
                    take(1)
            if epoch == 800:
                take(1)
            if loss < best:
                best, patience = loss, 3
            else:
                patience -= 1
            if not patience:
                break
        for step in range(1000):
            train()
            if random.random() < 1e-9:
                take(1)
    """)
    answer = fit(script, "--gpu", "t4")
    assert (answer.status, answer.fit["unreached"]) == (0, []), answer.stderr
    assert (answer.fit["least_bytes"] < GIB, answer.fit["worst_bytes"] // GIB) == (True, 4)


def test_a_size_whose_worst_case_has_no_room_is_unproven(fit):
    script = """
        from vramscope_fit import bounds
        bounds.note_size("how many tokens each expert gets", 4)
        take(20 if bounds.IS_WORST_CASE else 5)
    """
    answer = fit(script, "--gpu", "t4")
    assert (answer.status, answer.fit["verdict"], answer.fit["worst_bytes"] // GIB) == (1, "unproven", 20)
    assert "how many tokens each expert gets depends on real values" in answer.fit["unreached"][0]["why"]


def test_an_endless_process_does_not_stop_the_others(fit):
    script = """
        import multiprocessing
        import torch, without_dynamo

        def serve(is_repeating):
            weights = torch.ones(8, device="cuda", requires_grad=True)
            optimizer, steps = torch.optim.SGD([weights]), 0
            while True:
                weights.sum().backward()
                optimizer.step()
                if (steps := steps + 1) > 30:
                    is_repeating.set()

        is_repeating = multiprocessing.Event()
        multiprocessing.Process(target=serve, args=[is_repeating], daemon=True).start()
        is_repeating.wait()
        torch.empty(20 << 30, dtype=torch.uint8, device="cuda")
    """
    answer = fit(script, "--gpu", "t4")
    assert (answer.status, answer.fit["verdict"]) == (1, "does-not-fit"), answer.stderr


def test_a_late_leak_in_every_500th_step_fills_the_card(fit):
    script = training("""
        kept = []
        for step in range(200_000):
            train()
            if step > 20_000 and step % 500 == 0:
                kept.append(torch.empty(1 << 24, device="cuda"))
    """)
    answer = fit(script, "--gpu", "t4")
    assert (answer.status, answer.fit["verdict"]) == (1, "leaks"), answer.stderr


def test_a_job_that_needs_every_step_runs_again_whole_though_a_pipe_hides_its_death(fit):
    script = """
        from vramscope_fit import notes, pace
        take(1)
        if pace.SKIP_VARIABLE in os.environ:
            notes.write("skip")
            sys.exit(1)
        take(2)
    """
    answer = fit(script, "--gpu", "t4", launcher=["sh", "-c", f'{sys.executable} "$0" | cat'])
    assert (answer.status, answer.fit["needs_bytes"] // GIB) == (0, 3), answer.stderr


@pytest.mark.parametrize(
    ("gib", "rank"),
    [
        ("20 if rank == world - 1 else 1", 7),
        ("1 if rank < 4 else 20", 4),
        ("sizes[rank]", 5),
        ("1 + 2 * rank", 7),
        ("20 if one == 3 else 1", None),
    ],
)
def test_a_rank_that_is_unlike_the_first_two_runs_too(fit, gib, rank):
    script = f"""
        import subprocess
        from vramscope_fit.ranks import Layout
        if "RANK" not in os.environ:
            layout = Layout.chosen(8, 8)
            for rank in layout.running:
                subprocess.run([sys.executable, "train.py"], env=layout.variables(rank, dict(os.environ)))
        else:
            rank, world, one, sizes = int(os.environ["RANK"]), 8, 1, [1, 1, 1, 1, 1, 20, 1, 1]
            cuda.cudaSetDevice(rank)
            take({gib})
    """
    answer = fit(script, "--gpu", "t4", "--gpus", "8")
    assert [gpu["device"] for gpu in answer.fit["gpus"]][2:] == ([f"gpu:{rank}"] if rank else [])
    assert answer.fit["verdict"] == ("does-not-fit" if rank else "fits")


def test_libraries_loops_reach_their_ends_and_rotate_no_real_checkpoint(fit, tmp_path):
    real = tmp_path / "out/checkpoint-0/model.pt"
    real.parent.mkdir(parents=True)
    real.write_text("real")
    script = """
        import torch, lightning, os, transformers

        config = transformers.GPT2Config(n_layer=1, n_embd=32, n_head=2, vocab_size=99, n_positions=4096)
        model = transformers.GPT2LMHeadModel(config)
        rows = [{"input_ids": torch.ones(8).long(), "labels": torch.ones(8).long()}] * 400
        settings = transformers.TrainingArguments(
            "out", max_steps=9000, eval_strategy="steps", eval_steps=4000, report_to=[],
            save_steps=4000, save_total_limit=1, dataloader_num_workers=1,
        )
        class Unfreezer(transformers.TrainerCallback):
            def on_evaluate(self, args, state, control, metrics, **others):
                if "accuracy" in metrics:
                    model.requires_grad_()
                if metrics["eval_loss"] < 0.01:  # unreached
                    model.requires_grad_()
        trainer = transformers.Trainer(model, settings, train_dataset=rows, eval_dataset=rows[:8])
        trainer.add_callback(Unfreezer)
        trainer.train()
        evaluated = [entry["step"] for entry in trainer.state.log_history if "eval_loss" in entry]
        assert (evaluated[0], trainer.state.global_step) == (4000, 9000), evaluated
        assert os.listdir("out") == ["checkpoint-9000"]

        cache = transformers.DynamicCache(config=config)
        prompts = torch.ones(2, 10, dtype=torch.long, device="cuda")
        passes = []
        model.register_forward_hook(lambda *_: passes.append(None))
        tokens = model.eval().generate(prompts, max_new_tokens=4000, pad_token_id=0, past_key_values=cache)
        assert (tokens.shape, cache.get_seq_length(), len(passes)) == ((2, 4010), 4009, 16)

        seen = set()
        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(8, 8)
            def training_step(self, batch):
                if self.current_epoch == 30:
                    seen.add("unfrozen")
                return self.layer(batch).sum()
            def validation_step(self, batch):
                seen.add(self.global_step)
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters())
        loaders = [torch.utils.data.DataLoader(torch.ones(count, 8)) for count in (500, 2)]
        lightning.Trainer(max_epochs=50, logger=False, enable_progress_bar=False).fit(Model(), *loaders)
        assert seen >= {500, "unfrozen", 25_000}, seen

        # Nothing can settle this, which spares the test a second run.
        skipped = torch.optim.SGD(model.parameters())  # unreached
    """
    # In a namespace with no user mapped nothing can be mounted, as in Docker and on Ubuntu 24.04.
    no_mounts = ["unshare", "--user"]
    is_refused = subprocess.run([*no_mounts, "true"], capture_output=True).returncode
    answer = fit(script, "--gpu", "t4", wrapper=[] if is_refused else no_mounts)
    assert [it["line"] for it in answer.fit["unreached"]] == marked_lines(script), answer.stderr
    assert (answer.fit["ending"], "starting again" in answer.stderr) == ("finished", False)
    assert answer.fit["steps"] < 300
    assert (list((tmp_path / "out").iterdir()), real.read_text()) == ([real.parent], "real")
