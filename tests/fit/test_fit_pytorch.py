"""Real PyTorch jobs under `vramscope fit`."""

import os
import re
import shlex
import subprocess
import sys

import pytest

GIB, MIB = 1 << 30, 1 << 20


def marked_lines(script, mark="# made up"):
    return [number for number, line in enumerate(script.split("\n"), 1) if mark in line]


@pytest.mark.every_pytorch
def test_small_values_are_computed_and_an_endless_job_ends_with_its_checkpoint_untouched(fit, tmp_path):
    (tmp_path / "best.pt").write_text("weights")
    script = """
        import torch, os
        from vramscope_fit import notes
        numbers = torch.arange(10, device="cuda")
        assert f"kernels\\t{torch.__version__}\\tsm_" in open(notes.FILE).read()
        numbers[2:4] += 100
        assert (numbers * 2)[numbers > 8].tolist() == [204, 206, 18]
        assert torch.tensor([3, 1, 3]).cuda().unique().tolist() == [1, 3]
        assert numbers[:2].repeat_interleave(numbers[4:6]).shape == (9,)
        mask = torch.ones(512, 1024, dtype=torch.long)
        mask[0, 1000:] = 0
        assert mask.cuda().sum().item() == 512 * 1024 - 24
        with torch.inference_mode():
            assert torch.full((2,), 1.5, device="cuda").sum().item() == 3

        assert 0.14 < (torch.rand(320, 512, device="cuda") < 0.15).nonzero().size(0) / (320 * 512) < 0.16
        edges = torch.arange(6_000_000).view(2, -1).cuda()
        assert edges[:, edges[0] >= 10].shape == (2, 2_999_990)

        @torch.library.custom_op("tests::widen", mutates_args=())
        def widen(x: torch.Tensor) -> torch.Tensor:
            return x.new_empty(1)
        widen.register_kernel("cuda")(lambda x: x.new_empty(2))
        assert widen(numbers).numel() == 2

        host_state, gpu_state = torch.get_rng_state(), torch.cuda.get_rng_state()
        first = torch.rand(4, device="cuda").tolist()
        assert first != torch.rand(4, device="cuda").tolist()
        torch.cuda.set_rng_state(gpu_state)
        assert first == torch.rand(4, device="cuda").tolist() and host_state.equal(torch.get_rng_state())

        draws = torch.rand(3000, 2000, device="cuda")
        chosen = torch.bernoulli(torch.full_like(draws, 0.25)).bool() & (draws < 0.5)
        chosen[:, 1000:] = False
        assert 0.06 < draws[chosen].numel() / draws.numel() < 0.065
        assert chosen.sum().item() == (chosen & (draws < 0.5)).nonzero().size(0)
        depths = torch.arange(1e6).view(1000, -1).cuda()
        assert depths[depths * 2 < 600].numel() == 300

        scores = torch.randn(1 << 16, 8, device="cuda") @ torch.randn(8, 8, device="cuda")
        assert not scores.isnan().any()  # made up
        assert not ((scores < -2) | (scores > 2)).any()  # made up
        assert scores[scores > 0].numel() == scores.numel()  # made up
        assert scores.topk(2).indices.flatten().bincount().tolist() == [1 << 14] * 8  # made up
        assert scores.equal(scores)
        total = torch.zeros((), device="cuda")
        total += scores.sum()
        total.item()  # made up

        model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.BatchNorm2d(8)).cuda()
        optimizer, scaler = torch.optim.Adam(model.parameters()), torch.amp.GradScaler()
        while True:
            with torch.autocast("cuda"):
                loss = model(torch.randn(64, 3, 224, 224, device="cuda")).mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)  # made up
            scaler.update()
            if os.access(".", os.W_OK):
                torch.save(model.state_dict(), "best.pt")  # made up
    """
    answer = fit(script, "--gpu", "rtx-4090")
    assert (answer.status, answer.fit["ending"], answer.fit["unreached"]) == (0, "settled", [])
    assert answer.fit["steps"] >= 4
    assert (tmp_path / "best.pt").read_text() == "weights"
    assert [guess["line"] for guess in answer.fit["guessed"]] == marked_lines(script)
    assert "made up" not in answer.stderr


@pytest.mark.every_pytorch
def test_the_need_leaves_out_what_pytorch_can_do_without(fit):
    script = """
        import torch
        take = lambda mib: torch.empty(mib << 20, dtype=torch.uint8, device="cuda")
        for gib in (3, 4, 5):
            take(gib << 10)
        assert torch.cuda.max_memory_reserved() == 7 << 30

        torch.cuda.set_device(1)
        take(4000)
        splinter = take(20)
        take(20 + 4000)

        torch.cuda.set_device(2)
        images = torch.empty(3072, 64, 64, 64, device="cuda")
        torch.conv2d(images, images.new_empty(64, 64, 3, 3), padding=1)

        torch.cuda.set_device(3)
        torch.backends.cudnn.benchmark = True
        small = torch.empty(8, 256, 56, 56, device="cuda")
        torch.conv2d(small, small.new_empty(256, 256, 3, 3), padding=1)
    """
    answer = fit(script, "--gpu", "h100", "--gpus", "4", "--memory", "8700MiB")
    cached, splintered, convolving, benchmarking = (
        (gpu["needs_bytes"] // MIB - 630, gpu["least_bytes"] // MIB - 630) for gpu in answer.fit["gpus"]
    )
    assert cached == (7 << 10, 5 << 10)
    assert (answer.fit["verdict"], splintered[1]) == ("within-margin", 8020)
    assert (convolving[1], "slower kernels" in answer.stderr) == (6 << 10, True)
    # An H200's FFT engine asked for 2,180 MiB.
    assert (benchmarking[0] // 100, benchmarking[1] < 150) == (22, True)
    assert "OOM" not in answer.stderr
    assert "out of memory" not in answer.stderr


def test_a_job_that_ran_out_is_given_a_command_that_says_by_how_much(record, tmp_path):
    script = """
        import torch
        model = torch.nn.Sequential(*[torch.nn.Linear(4096, 4096) for _ in range(8)]).cuda()
        for step in range(3):
            model(torch.randn(1 << 15, 4096, device="cuda")).sum().backward()
    """
    (finding,) = record(script, gpus=1, simulator=["--memory", "3072"]).alarms
    command = shlex.split(finding["details"][-1].removeprefix("to try a change with no GPU: "))
    assert command[:5] == ["vramscope", "fit", "--memory", "3072MiB", "--"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1
    assert "does not fit, by" in done.stderr
    assert "= fix: " in done.stderr
    assert len(set(re.findall(r"(?<!then )needs ([\d.]+ .iB)", done.stderr))) == 1
    for workings in ["caught this", "-sim.so", "not on the card", "estimated"]:
        assert workings not in done.stderr


def test_compiled_code_and_libraries_take_what_they_did_on_an_h100(fit, tmp_path):
    script = """
        import torch
        def work(x):
            turns, results = 0, []
            while turns < 2:
                turns += 1
            for turn in range(turns):
                if turn % 2 == 1:
                    results.append((x.sin() + 1).cos() * 2)
            return results
        torch.compile(work, fullgraph=True)(torch.randn(1 << 28, device="cuda"))
        assert torch.cuda.max_memory_allocated() == 2 << 30

        def stage(x, step):
            if step == 7000:
                x = x.repeat(2)
            return x + 1
        class Counting:
            steps = 0
            def stage(self, x):
                self.steps += 1
                if self.steps == 5000:  # unreached
                    x = x.repeat(2)
                return x + 1
        stages = [torch.compile(it, backend="eager", fullgraph=True) for it in (stage, Counting().stage)]
        x, sizes = torch.ones(1, device="cuda"), set()
        for step in range(10_000):
            sizes.add(len(stages[0](x, step)))
            stages[1](x)
        assert sizes == {1, 2}

        from torch.nn.functional import conv2d, scaled_dot_product_attention

        def empty(*shape):
            return torch.empty(shape, device="cuda")

        def scratch_mib(work):
            torch.cuda.reset_peak_memory_stats()
            result = work()
            return result, (torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()) >> 20

        images, filters = empty(128, 256, 56, 56), empty(256, 256, 3, 3)
        assert scratch_mib(lambda: conv2d(images, filters, padding=1))[1] == 786

        # This kernel is compiled as the job runs.
        filters.erfinv_()

        lstm, sequence = torch.nn.LSTM(1024, 1024, 3).cuda(), empty(128, 64, 1024)
        assert 315 < scratch_mib(lambda: lstm(sequence))[1] < 325

        signals = empty(64, 131072)
        assert scratch_mib(lambda: torch.fft.rfft(signals))[1] == 32
        square = empty(2048, 2048)
        assert scratch_mib(lambda: torch.linalg.eigh(square))[1] == 65
        torch.linalg.qr(empty(64, 32, 32))
        assert (torch.eye(64).to_sparse().cuda() @ empty(64, 8)).shape == (64, 8)

        inputs = [empty(4, heads, 2048, 64).bfloat16().requires_grad_() for heads in (32, 8, 8)]
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.CUDNN_ATTENTION):
            attended = scaled_dot_product_attention(*inputs, is_causal=True, enable_gqa=True)
        gradient = torch.empty_like(attended)
        assert scratch_mib(lambda: torch.autograd.grad(attended, inputs, gradient))[1] in (129, 130)

        # A stream that waits for a captured one joins the capture, and may then allocate.
        side = torch.cuda.Stream()
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                empty(1 << 26)
            torch.cuda.current_stream().wait_stream(side)

        with torch.profiler.profile():
            square.zero_()

        # These check their arguments' values.
        torch.normal(signals, signals.exp())
        torch.distributions.Categorical(probs=signals.softmax(-1)).sample()
        torch.isin(torch.arange(100, device="cuda"), torch.arange(200, device="cuda"))
    """
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    answer = fit(script, "--gpu", "h100", "--writes", "allow", env=environment)
    assert [it["line"] for it in answer.fit["unreached"]] == marked_lines(script, "# unreached")
    assert not (tmp_path / "cache").exists()


@pytest.mark.every_pytorch
def test_two_ranks_stand_for_eight_and_skip_alike_and_their_stray_contexts_count(fit):
    script = """
        import os, torch
        import torch.distributed as dist
        rank = int(os.environ["LOCAL_RANK"])
        torch.cuda.mem_get_info(0)
        torch.cuda.set_device(rank)
        dist.init_process_group("nccl")
        settings, count = [{"from": rank}], torch.ones(1, dtype=torch.long, device="cuda")
        dist.broadcast_object_list(settings)
        dist.all_reduce(count)
        assert (settings, count.item()) == ([{"from": 0}], 8)
        ranks = [torch.zeros_like(count) for _ in range(8)]
        dist.all_gather(ranks, torch.tensor([rank], device="cuda"))
        assert torch.cat(ranks).tolist() == [0] + [1] * 7
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4096, 4096).cuda())
        for step in range(3):
            model(torch.randn(64, 4096, device="cuda")).sum().backward()
        for step in range(10_000):
            if rank == 0 and step == 5000:
                os.system("echo reached 5000")
            dist.all_reduce(count.fill_(step))
            assert count.item() == 8 * step
        dist.destroy_process_group()
    """
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "8"]
    answer = fit(script, "--gpu", "h100", "--gpus", "8", launcher=launcher)
    assert ("Traceback" in answer.stderr, "starting again" in answer.stderr) == (False, False)
    assert "reached 5000" in answer.stdout
    first, rest = answer.fit["gpus"]
    assert rest["ranks"] == list(range(1, 8))
    assert first["estimated_bytes"] - rest["estimated_bytes"] == 7 * 630 * MIB
    assert "stray-context" in [finding["kind"] for finding in answer.report["findings"]]
    assert answer.fit["guessed"] == []
    assert answer.report["notices"] == ["rank 1 ran for ranks 2-7 too; --all-ranks runs them all"]


def test_a_pipeline_on_128_nodes_runs_one_rank_of_each_kind(fit):
    script = """
        import os, torch
        import torch.distributed as dist
        from torch.distributed.device_mesh import init_device_mesh
        rank, local_rank = int(os.environ["RANK"]), int(os.environ["LOCAL_RANK"])
        assert (local_rank, torch.cuda.device_count()) == (rank % 8, 8)
        torch.cuda.set_device(local_rank)
        dist.init_process_group("cpu:gloo,cuda:nccl", device_id=torch.device("cuda", local_rank))
        mesh = init_device_mesh("cuda", (2, 512), mesh_dim_names=("stages", "shards"))

        settings, everyones = [rank], [None] * 1024
        dist.broadcast_object_list(settings, device=torch.device("cpu"))
        dist.all_gather_object(everyones, "same")
        assert (settings, set(everyones)) == ([0], {"same"})
        counts = torch.full((512,), 7, device="cuda")
        dist.all_to_all_single(received := torch.empty_like(counts), counts, group=mesh.get_group("shards"))
        assert received.tolist() == [7] * 512

        gib = torch.tensor([3 if rank < 512 else 0], device="cuda")
        (dist.send if rank < 512 else dist.recv)(gib, (rank + 512) % 1024, mesh.get_group("stages"))
        torch.empty((gib.item() << 30) * (1 + rank // 512), dtype=torch.uint8, device="cuda")
    """
    nodes = "--nnodes", "128", "--rdzv-backend", "c10d", "--rdzv-endpoint", "head-node:29400"
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "8", *nodes]
    # Forked ranks need not import PyTorch again.
    launcher = ["env", "PYTORCH_NVML_BASED_CUDA_CHECK=1", *launcher, "--run-path", "--start-method", "fork"]
    answer = fit(script, "--gpu", "h100", "--gpus", "1024", launcher=launcher)
    assert (answer.status, "Traceback" in answer.stderr) == (0, False), answer.stderr
    kinds = [(gpu["ranks"][0], gpu["ranks"][-1], gpu["simulated_bytes"] // GIB) for gpu in answer.fit["gpus"]]
    assert kinds == [(0, 0, 3), (1, 511, 3), (512, 512, 6), (513, 1023, 6)]
