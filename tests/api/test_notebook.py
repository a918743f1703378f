"""In a real IPython kernel, which is under `vramscope run` unless a test gives its own launcher."""

import sys

import pytest
from jupyter_client import KernelManager


@pytest.fixture
def cell(tmp_path, request):
    """Runs a cell, and returns its result by MIME type, and what it printed."""
    manager = KernelManager(transport="ipc", ip=str(tmp_path / "kernel"))
    launcher = getattr(request, "param", ["vramscope", "run", "--output", str(tmp_path / "recording"), "--"])
    kernel = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    manager.kernel_spec.argv = [*launcher, *kernel]
    manager.start_kernel(cwd=tmp_path)
    client = manager.client()
    client.start_channels()

    def cell(code):
        result = {}

        def collect(message):
            result.update(message["content"].get("data", {}))
            result["printed"] = result.get("printed", "") + message["content"].get("text", "")
            result["tracebacks"] = result.get("tracebacks", 0) + (message["msg_type"] == "error")

        reply = client.execute_interactive(code, stop_on_error=False, output_hook=collect)
        return {**result, "error": reply["content"].get("ename")}

    try:
        client.wait_for_ready(timeout=120)
        yield cell
    finally:
        client.stop_channels()
        manager.shutdown_kernel()


def test_outputs_and_the_last_traceback_are_named_and_the_advice_frees_them(cell):
    def holders():
        return cell("vramscope.holders()")["text/plain"]

    cell("import torch, vramscope")
    cell("batch = torch.ones(1 << 20); batch")
    assert "batch (global), also held by Out[2] and _\n" in holders()
    cell("del batch")
    assert "  Out[2] (global), also held by __\n" in holders()
    cell("def step():\n    activations = torch.ones(2 << 20)\n    raise ValueError\nstep()")

    shown = cell("vramscope.holders()")
    traceback = "the last traceback: last_value (global of sys) -> traceback of ValueError -> frame of step"
    assert f"{traceback} -> activations" in shown["text/plain"]
    assert ":2: activations = torch.ones(2 << 20)" in shown["text/plain"]
    assert "<table>" in shown["text/html"]
    assert "torch.ones(2 &lt;&lt; 20)" in shown["text/html"]

    for advice in ["%reset -f out", "1/0"]:
        assert f"`{advice}`" in shown["text/plain"]
        cell(advice)
    cell("vramscope.release();")
    assert holders() == "This process holds no tensors."


@pytest.mark.parametrize("cell", [["vramscope-sim", "--memory", "4096", "--"]], indirect=True)
def test_the_extension_explains_a_failure_and_measures_a_cell(cell):
    cell("%load_ext vramscope\nimport torch\ndef block(mib): return torch.empty(mib << 18, device='cuda')")
    measured = cell("%%vramscope\nweights = block(1000)\nblock(200).shape")["printed"]
    assert " 1200 MiB on cuda:0.\nIt left behind 1000 MiB on cuda:0" in measured
    assert "weights (global)" in measured
    for code, error in [("block(8); 1 / 0", "ZeroDivisionError"), ("block(", "SyntaxError")]:
        failed = cell(f"%%vramscope\n{code}")
        assert (failed["error"], failed["tracebacks"]) == (error, 1)
    assert cell("%%vramscope\nblock(5000)")["printed"].count("error[oom-") == 1
    assert cell("raise KeyError('memory')")["printed"] == ""

    variables = "; ".join(f"part_{index} = block(200)" for index in range(12))
    verdict = cell(f"def step():\n    {variables}; block(400)\nstep()")["printed"]
    assert verdict.startswith("error[oom-capacity]")
    # All twelve are one row, which leaves room for the user's own name.
    assert "2400 MiB  cuda:0" in verdict
    assert "200 MiB in the last traceback" in verdict
    assert "weights (global)" in verdict
