"""vLLM starts as it does on a card: it loads, profiles, captures its graphs and sizes its KV cache.

Its memory is then fixed. So each request runs its prompt, and gets all of its tokens in that one step.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any

from .. import notes
from .compiled import Extension

# `fit` calls a job that leaves less of the card free "within the margin".
MARGIN = 0.02


def skip_compilation(module: Any) -> None:
    """This only compiles and tunes kernels. The warm-up that follows it takes the memory."""
    module.kernel_warmup = lambda *args, **kwargs: None


def skip_flashinfers_kernels(module: Any) -> None:
    """FlashInfer allocates in Python, and would compile its kernels with nvcc."""
    module.JitSpec.build_and_load = lambda *args, **kwargs: Extension()


def report_refusal(check: Callable[..., Any]) -> Callable[..., Any]:
    """vLLM refuses to start where it finds too little room, and so never runs out."""

    @functools.wraps(check)
    def check_and_report(*args: Any, **kwargs: Any) -> Any:
        try:
            return check(*args, **kwargs)
        except ValueError as error:
            notes.write("refused", f"vLLM did not start: {error}")
            raise

    return check_and_report


def watch_budget(module: Any) -> None:
    if not hasattr(module, "request_memory"):
        return
    request = report_refusal(module.request_memory)

    def request_memory(snapshot: Any, settings: Any, *args: Any, **kwargs: Any) -> Any:
        """An engine that fills the card adapts to any error of the simulation, so it leaves the margin."""
        requested = request(snapshot, settings, *args, **kwargs)
        if (settings.gpu_memory_utilization or 1) < 1 - MARGIN:
            return requested
        return min(requested, snapshot.free_memory - int(snapshot.total_memory * MARGIN))

    module.request_memory = request_memory


def watch_cache(module: Any) -> None:
    for name in "check_enough_kv_cache_memory", "_check_enough_kv_cache_memory":
        if hasattr(module, name):
            setattr(module, name, report_refusal(getattr(module, name)))


def finish_requests(module: Any) -> None:
    """Kernels decide how many tokens were sampled, so no request would ever end."""
    update = module.Scheduler.update_from_output

    @functools.wraps(update)
    def update_from_output(scheduler: Any, scheduled: Any, output: Any) -> Any:
        if output.sampled_token_ids:
            counts = [tokens_left(scheduler, scheduled, name) for name in output.req_ids]
            # The ends of a vocabulary hold the tokens that stop generation.
            token = scheduler.vllm_config.model_config.get_vocab_size() // 2
            output.sampled_token_ids = [[token] * count for count in counts]
            output.logprobs = output.logprobs and made_up_logprobs(output.logprobs, token, counts)
            scheduled.scheduled_spec_decode_tokens = {}
        return update(scheduler, scheduled, output)

    module.Scheduler.update_from_output = update_from_output


def tokens_left(scheduler: Any, scheduled: Any, name: str) -> int:
    request = scheduler.requests.get(name)
    if request is None or request.is_finished():
        return 0
    # The next step may have been scheduled already.
    step = scheduled.num_scheduled_tokens.get(name, 0)
    ahead = getattr(request, "num_in_flight_tokens", step) - step
    if request.num_computed_tokens - ahead < request.num_prompt_tokens:
        return 0
    count: int = min(
        request.max_tokens - request.num_output_tokens, scheduler.max_model_len - request.num_tokens
    )
    if request.num_output_placeholders:
        request.num_output_placeholders = count
    return count


def made_up_logprobs(sampled: Any, token: int, counts: list[int]) -> Any:
    import numpy

    rows, width = sum(counts), sampled.logprobs.shape[1]
    # The sampled token comes first, and then the likeliest, of which it is the first.
    tokens = numpy.array([token, *range(token, token - width + 1, -1)], dtype=numpy.int32)
    return type(sampled)(
        numpy.tile(tokens, (rows, 1)),
        numpy.full((rows, width), -0.5, dtype=numpy.float32),
        numpy.ones(rows, dtype=numpy.int32),
        numpy.cumsum([0, *counts]).tolist(),
    )


def stop_once_serving(module: Any) -> None:
    """A server never ends. Where it is the whole job, all has been seen once it is ready to listen."""
    serve = getattr(module, "serve_http", None)

    async def serve_http(*args: Any, **kwargs: Any) -> Any:
        with open(f"/proc/{os.getppid()}/cmdline", "rb") as parent:
            if parent.read().split(b"\0")[1:2] == [b"fit-job"]:
                notes.write("serving")
        return await serve(*args, **kwargs)

    if serve:
        module.serve_http = serve_http


ADAPTERS = {
    "flashinfer.jit.core": skip_flashinfers_kernels,
    "vllm.entrypoints.launcher": stop_once_serving,
    "vllm.entrypoints.launchers.launcher": stop_once_serving,
    "vllm.model_executor.warmup.kernel_warmup": skip_compilation,
    "vllm.v1.core.kv_cache_utils": watch_cache,
    "vllm.v1.core.sched.scheduler": finish_requests,
    "vllm.v1.worker.utils": watch_budget,
}
