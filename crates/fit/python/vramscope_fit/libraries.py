"""What is changed in each library, by the name of its module."""

from __future__ import annotations

import functools
import math
import os
import sys
import weakref
from collections.abc import Callable
from typing import Any

from . import bounds, conditions, counters, draws, flows, frameworks, loaders, notes, ranks, stacks
from .pace import work

# Before this, Python cannot stand between the dispatcher and an operator.
OLDEST_TORCH = (2, 4)
COPIES_BETWEEN_CLOSURES = 16
HUB_UPLOADS = ("create_", "preupload_", "upload_")


def nothing(*args: Any, **kwargs: Any) -> None:
    pass


def adapt_torch(torch: Any) -> None:
    if not torch.backends.cuda.is_built():
        notes.write("cpu-only", torch.__version__)
        return
    if tuple(map(int, torch.__version__.split(".")[:2])) < OLDEST_TORCH:
        notes.write("too-old", torch.__version__)
        sys.exit(1)
    from . import initial_weights, operators

    operators.follow()
    initial_weights.shorten()
    torch.default_generator.manual_seed(draws.seed())
    torch.cuda.manual_seed_all(draws.seed())
    conditions.is_compiling = torch.compiler.is_dynamo_compiling
    notes.write("followed")
    if "VRAMSCOPE_FIT_AUDIT" in os.environ:
        from . import audit

        audit.start()
    # Asking at once would keep a forked child from using the GPU.
    torch.cuda._lazy_call(lambda: report_kernels(torch))
    properties = torch._C._CudaDeviceProperties
    properties.total_memory = property(reading_card_size(properties.total_memory.fget))


def report_kernels(torch: Any) -> None:
    if architectures := torch._C._cuda_getArchFlags():
        notes.write("kernels", torch.__version__, architectures)


def reading_card_size(function: Callable[..., Any]) -> Callable[..., Any]:
    """A job that asks for the card's size may act on it, so its need on one card says nothing of another."""

    @functools.wraps(function)
    def read(*args: Any, **kwargs: Any) -> Any:
        # PyTorch's compiler reads it only to name its caches.
        if not sys._getframe(1).f_globals.get("__name__", "").startswith("torch._inductor"):
            notes.write_once("read-card-size")
        return function(*args, **kwargs)

    return read


def report_reads_of_card_size(module: Any) -> None:
    for name in (
        "mem_get_info",
        "set_per_process_memory_fraction",
        "get_memory_info",
        "nvmlDeviceGetMemoryInfo",
    ):
        if hasattr(module, name):
            setattr(module, name, reading_card_size(getattr(module, name)))


def report_steps(module: Any) -> None:
    """An optimizer makes its state in its first step, so a job does not fit until each has taken one."""
    torch, initialise = module.torch, module.Optimizer.__init__

    @functools.wraps(initialise)
    def announce(self: Any, *args: Any, **kwargs: Any) -> None:
        initialise(self, *args, **kwargs)
        work.optimizers += 1
        notes.write("optimizer", id(self), *notes.users_line())
        weakref.finalize(self, notes.write, "optimizer-gone", id(self)).atexit = False

    def stepped(optimizer: Any, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_compiling():
            return
        work.steps += 1
        notes.write("step", id(optimizer))

    module.Optimizer.__init__ = announce
    module.register_optimizer_step_post_hook(stepped)


def doubt_plateaus(module: Any) -> None:
    """A made-up metric decides when this scheduler lowers the learning rate, and a job may act on that."""
    step = module.ReduceLROnPlateau.step

    @functools.wraps(step)
    def step_and_doubt(*args: Any, **kwargs: Any) -> Any:
        flows.made_up.add([".param_groups", "get_last_lr()", "._last_lr", ".num_bad_epochs"])
        return step(*args, **kwargs)

    module.ReduceLROnPlateau.step = step_and_doubt


def keep_lbfgs_history(module: Any) -> None:
    """Each iteration keeps two copies of the parameters, but with made-up values it finds no reason to."""
    step = module.LBFGS.step

    @functools.wraps(step)
    def step_with_history(self: Any, closure: Callable[[], Any]) -> Any:
        settings, first = self.param_groups[0], self._params[0]
        self.vramscope_steps = getattr(self, "vramscope_steps", 0) + 1
        # The steps of a longer loop may be skipped.
        iterations = settings["max_iter"] * self.vramscope_steps if self.vramscope_steps < 4 else math.inf
        history = vars(self).setdefault("vramscope_history", [])
        while first.is_cuda and len(history) < 2 * min(settings["history_size"], iterations - 1):
            # The copies take cached blocks that the closure has left, as they do between real iterations.
            if len(history) % COPIES_BETWEEN_CLOSURES == 0:
                with module.torch.enable_grad():
                    closure()
            history.append(first.new_empty(self._numel()))
        return step(self, closure)

    module.LBFGS.step = step_with_history


def match_regions(module: Any) -> None:
    """A detector's made-up proposals overlap no object.

    An untrained one's seldom do, and a trained one's often do.
    """
    torch, match = module.torch, module.Matcher.__call__

    @functools.wraps(match)
    def match_some(self: Any, overlaps: Any) -> Any:
        matches = match(self, overlaps)
        # Anchors are matched with that setting. The regions for the heads end with the objects' own boxes.
        if matches.is_cuda and not self.allow_low_quality_matches:
            objects, regions = overlaps.shape
            chosen = torch.full((regions,), self.BELOW_LOW_THRESHOLD, device="cpu")
            chosen[-(regions // 2 if bounds.IS_WORST_CASE else objects) :] = 0
            matches.copy_(chosen)
            bounds.note_size("how many regions hold an object", math.inf)
        return matches

    module.Matcher.__call__ = match_some


def report_waits(module: Any) -> None:
    """A process that waits for an endless one will do nothing new."""
    owner = getattr(module, "BaseProcess", None) or module.ProcessContext
    join = owner.join

    @functools.wraps(join)
    def wait(self: Any, timeout: float | None = None, *args: Any, **kwargs: Any) -> Any:
        if timeout is None:
            notes.write("waits", getattr(self, "pid", 0))
        try:
            return join(self, timeout, *args, **kwargs)
        finally:
            notes.write("resumes")

    owner.join = wait


def report_offloading(module: Any) -> None:
    """`device_map="auto"` makes any model fit, by leaving on the host what has no room."""
    dispatch = module.dispatch_model

    @functools.wraps(dispatch)
    def dispatch_model(model: Any, device_map: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if offloaded := sum(str(device) in ("cpu", "disk") for device in device_map.values()):
            notes.write("offloaded", offloaded, len(device_map))
        return dispatch(model, device_map, *args, **kwargs)

    module.dispatch_model = dispatch_model


def trust_distributions(module: Any) -> None:
    """Made-up probabilities do not add up to 1."""
    module.Distribution.set_default_validate_args(False)


def see_compiled_comparisons(module: Any) -> None:
    counters.while_compiling = module.comptime


def skip_graph_annotations(module: Any) -> None:
    """They label a graph's kernels for a profiler, and a simulated graph has none."""
    module._probe_tools_id = lambda: False


def profile_only_the_host(module: Any) -> None:
    """CUPTI, which traces kernels, crashes without a real driver."""

    def without_cuda(start: Callable[..., Any]) -> Callable[..., Any]:
        return lambda config, activities, *args, **kwargs: start(
            config, set(activities) - {module.ProfilerActivity.CUDA}, *args, **kwargs
        )

    module._prepare_profiler = without_cuda(module._prepare_profiler)
    module._enable_profiler = without_cuda(module._enable_profiler)


def prefer_padding(module: Any) -> None:
    """Inductor pads a misaligned matrix product if that times faster, as it does on tensor cores."""

    def time(product: Callable[[], object]) -> float:
        product()
        return 2.0 if product.__name__ == "orig_bench_fn" else 1.0

    module.get_do_bench = lambda: time


def skip_uploads(module: Any) -> None:
    """The sandbox refuses every write to the hub. These would then end a job that sets `push_to_hub`."""

    def create_repo(self: Any, repo_id: str, **kwargs: Any) -> Any:
        return module.RepoUrl(f"{self.endpoint}/{repo_id if '/' in repo_id else 'simulated/' + repo_id}")

    for name in [name for name in vars(module.HfApi) if name.startswith(HUB_UPLOADS)]:
        setattr(module.HfApi, name, create_repo if name == "create_repo" else nothing)
        # The module's functions are methods that were bound before this.
        setattr(module, name, getattr(module.api, name))


def disable_init(tracker: Any) -> None:
    """A tracker's `mode` argument would overrule the variable that keeps it from waiting for its server."""
    start = tracker.init
    tracker.init = functools.wraps(start)(
        lambda *args, **kwargs: start(*args, **{**kwargs, "mode": "disabled"})
    )


def log_locally(mlflow: Any) -> None:
    """MLflow ends a job that cannot reach its server."""
    connect = mlflow.tracking.MlflowClient.__init__

    def connect_locally(client: Any, tracking_uri: Any = None, *args: Any, **kwargs: Any) -> None:
        connect(client, None, *args, **kwargs)

    mlflow.tracking.MlflowClient.__init__ = connect_locally
    mlflow.set_tracking_uri = nothing


ADAPTERS: dict[str, Callable[[Any], None]] = {
    "random": lambda module: module.seed(draws.seed()),
    "numpy.random": draws.seed_numpy,
    "torch": adapt_torch,
    "torch._dynamo.comptime": see_compiled_comparisons,
    "torch.optim.optimizer": report_steps,
    "torch.utils.data.dataloader": loaders.watch,
    "transformers.trainer_callback": frameworks.lead_trainer,
    "transformers.generation.utils": frameworks.lead_generation,
    "lightning.pytorch.loops.training_epoch_loop": frameworks.lead_lightnings_batches,
    "lightning.pytorch.loops.fit_loop": frameworks.lead_lightnings_epochs,
    "pytorch_lightning.loops.training_epoch_loop": frameworks.lead_lightnings_batches,
    "pytorch_lightning.loops.fit_loop": frameworks.lead_lightnings_epochs,
    "lightning.pytorch.callbacks.early_stopping": frameworks.ignore_lightnings_early_stopping,
    "pytorch_lightning.callbacks.early_stopping": frameworks.ignore_lightnings_early_stopping,
    "accelerate.big_modeling": report_offloading,
    "torch.distributions.distribution": trust_distributions,
    "torch.optim.lr_scheduler": doubt_plateaus,
    "torch.optim.lbfgs": keep_lbfgs_history,
    "torchvision.models.detection._utils": match_regions,
    "torch.autograd.profiler": profile_only_the_host,
    "torch.cuda._graph_annotations": skip_graph_annotations,
    "torch.cuda.memory": report_reads_of_card_size,
    "torch.accelerator.memory": report_reads_of_card_size,
    "pynvml": report_reads_of_card_size,
    "multiprocessing.process": report_waits,
    "torch.multiprocessing.spawn": report_waits,
    "torch.distributed.launcher.api": ranks.adapt_torchrun,
    "torch.distributed.elastic.agent.server.local_elastic_agent": ranks.adapt_workers,
    "torch.distributed.rendezvous": ranks.adapt_store,
    "torch.distributed.distributed_c10d": ranks.adapt_groups,
    "torch._inductor.fx_passes.pad_mm": prefer_padding,
    "huggingface_hub.hf_api": skip_uploads,
    "wandb": disable_init,
    "swanlab": disable_init,
    "mlflow": log_locally,
    **stacks.ADAPTERS,
}
