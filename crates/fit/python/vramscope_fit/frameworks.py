"""Moves on the loops that libraries own: those of Trainer, Lightning and `generate`."""

from __future__ import annotations

import functools
import math
from typing import Any

from . import flows, notes
from .pace import Pace, work

# A generation with more new tokens than this runs its first and last few only.
MANY_TOKENS, TOKENS_RUN = 128, 16
# Where Trainer hands its losses and metrics to the job's callbacks, as flows.py names those places.
TRAINERS_MEASUREMENTS = (
    "on_log(logs)",
    "on_evaluate(metrics)",
    ".logs",
    ".metrics",
    ".log_history",
    ".best_metric",
)


def here(loop: str = "steps") -> tuple[Any, ...]:
    """The user's line that called the library."""
    return (*notes.users_line(), 0, loop, 0)


def lead_trainer(module: Any) -> None:
    flows.made_up.add(TRAINERS_MEASUREMENTS)
    handler = module.CallbackHandler
    begin_epoch, end_step, end_epoch = handler.on_epoch_begin, handler.on_step_end, handler.on_epoch_end

    def on_epoch_begin(self: Any, args: Any, state: Any, *rest: Any, **kwargs: Any) -> Any:
        # The rest of the training is one loop, unless the user's own code acts on epochs.
        self.vramscope_end = state.max_steps
        if any(map(acts_on_epochs, self.callbacks)):
            try:
                steps = math.ceil(len(self.train_dataloader) / args.gradient_accumulation_steps)
                self.vramscope_end = min((state.global_step // steps + 1) * steps, state.max_steps)
            except TypeError:
                notes.write("unreached", *here()[:2], "the later epochs of a stream were not run")
        if not getattr(self, "vramscope_pace", None):
            self.vramscope_pace = Pace(here())
        return begin_epoch(self, args, state, *rest, **kwargs)

    def on_step_end(self: Any, args: Any, state: Any, *rest: Any, **kwargs: Any) -> Any:
        control = end_step(self, args, state, *rest, **kwargs)
        # Some subclasses have a loop of their own, with no epochs.
        if not getattr(self, "vramscope_pace", None):
            return control
        pace, remaining = self.vramscope_pace, self.vramscope_end - state.global_step
        if args.eval_strategy == "steps":
            pace.see(pace.site, state.global_step, int(state.eval_steps), 0)
        count = pace.advance(remaining) if remaining > 0 else 0
        # Trainer is about to evaluate or save under this step's number.
        if count and not (control.should_evaluate or control.should_save):
            pace.skip(count)
            state.global_step += count
        if remaining <= 0 and pace.landing >= 0:
            control.should_epoch_stop = True
            state.epoch = float(math.ceil(state.epoch))
        return control

    def on_epoch_end(self: Any, args: Any, state: Any, *rest: Any, **kwargs: Any) -> Any:
        pace = getattr(self, "vramscope_pace", None)
        if pace and (state.global_step >= self.vramscope_end or self.vramscope_end < state.max_steps):
            pace.close(0)
            self.vramscope_pace = None
        return end_epoch(self, args, state, *rest, **kwargs)

    handler.on_epoch_begin, handler.on_step_end, handler.on_epoch_end = (
        on_epoch_begin,
        on_step_end,
        on_epoch_end,
    )
    # A made-up metric never improves. The job is led to its end, where it might have come.
    module.EarlyStoppingCallback.on_evaluate = lambda *args, **kwargs: None


def acts_on_epochs(callback: Any) -> bool:
    hooks = (getattr(callback, name, None) for name in ("on_epoch_begin", "on_epoch_end"))
    return any(hasattr(hook, "__code__") and notes.is_users(hook.__code__.co_filename) for hook in hooks)


def count_on(tracker: Any, count: int) -> None:
    """Lightning counts each thing as ready, started, processed and completed."""
    for counts in tracker.total, tracker.current:
        for name, value in vars(counts).items():
            setattr(counts, name, value + count)


def skip_lightnings_steps(loop: Any, count: int) -> None:
    count_on(loop.automatic_optimization.optim_progress.optimizer.step, count)
    loop._batches_that_stepped += count


def lead_lightnings_batches(module: Any) -> None:
    loop = module._TrainingEpochLoop
    begin, end_batch = loop.on_run_start, loop.on_advance_end

    def on_run_start(self: Any, *args: Any, **kwargs: Any) -> None:
        self.vramscope_pace = Pace(here())
        begin(self, *args, **kwargs)

    def on_advance_end(self: Any, *args: Any, **kwargs: Any) -> None:
        end_batch(self, *args, **kwargs)
        trainer, pace, done = self.trainer, self.vramscope_pace, self.batch_progress.current.ready
        remaining = trainer.num_training_batches - done
        if trainer.max_steps > 0:
            remaining = min(
                remaining, (trainer.max_steps - self.global_step) * trainer.accumulate_grad_batches
            )
        if remaining == math.inf or not trainer.lightning_module.automatic_optimization:
            return
        if type(trainer.val_check_batch) is int:
            pace.see(pace.site, done, trainer.val_check_batch, 0)
        if remaining <= 0 or self.batch_progress.is_last_batch:
            pace.close(0)
        elif count := pace.advance(remaining):
            pace.skip(count)
            count_on(self.batch_progress, count)
            skip_lightnings_steps(self, count // trainer.accumulate_grad_batches)

    loop.on_run_start, loop.on_advance_end = on_run_start, on_advance_end


def lead_lightnings_epochs(module: Any) -> None:
    loop = module._FitLoop
    begin, end_epoch = loop.on_run_start, loop.on_advance_end

    def on_run_start(self: Any, *args: Any, **kwargs: Any) -> None:
        self.vramscope_pace = Pace(here("epochs"))
        begin(self, *args, **kwargs)

    def on_advance_end(self: Any, *args: Any, **kwargs: Any) -> None:
        end_epoch(self, *args, **kwargs)
        trainer, pace, done = self.trainer, self.vramscope_pace, self.epoch_progress.current.processed
        steps = max(trainer.global_step // done, 1)
        limits = [self.max_epochs - done] if (self.max_epochs or 0) > 0 else []
        if trainer.max_steps > 0:
            limits.append((trainer.max_steps - trainer.global_step) // steps)
        if trainer.check_val_every_n_epoch:
            pace.see(pace.site, done, trainer.check_val_every_n_epoch, 0)
        if not limits or not trainer.lightning_module.automatic_optimization:
            return
        if min(limits) <= 0 or trainer.should_stop:
            pace.close(max(min(limits), 0))
        elif count := pace.advance(min(limits), explains_sizes=True):
            pace.skip(count)
            count_on(self.epoch_progress, count)
            skip_lightnings_steps(self.epoch_loop, count * steps)

    loop.on_run_start, loop.on_advance_end = on_run_start, on_advance_end


def ignore_lightnings_early_stopping(module: Any) -> None:
    """A made-up metric never improves. A job with no other end keeps its early stopping."""
    check = module.EarlyStopping._run_early_stopping_check

    def check_unless_bounded(self: Any, trainer: Any) -> None:
        if max(trainer.max_epochs or 0, trainer.max_steps) <= 0:
            check(self, trainer)

    module.EarlyStopping._run_early_stopping_check = check_unless_bounded


def lead_generation(module: Any) -> None:
    """Lengthens the KV cache and the mask after the first tokens, and stops that much sooner."""
    torch, mixin = module.torch, module.GenerationMixin
    sample, update = mixin._sample, mixin._update_model_kwargs_for_generation

    def lengthened(tensor: Any, count: int, dimension: int) -> Any:
        """Repeats its last position."""
        last = tensor.narrow(dimension, tensor.size(dimension) - 1, 1)
        shape = list(last.shape)
        shape[dimension] = count
        return torch.cat([tensor, last.expand(shape)], dimension)

    @functools.wraps(sample)
    def sample_ends(self: Any, input_ids: Any, *args: Any, **kwargs: Any) -> Any:
        limits = [
            it for it in kwargs.get("stopping_criteria", ()) if type(it).__name__ == "MaxLengthCriteria"
        ]
        new_tokens = limits[0].max_length - input_ids.size(1) if len(limits) == 1 else 0
        if new_tokens <= MANY_TOKENS or not has_plain_cache(self, kwargs):
            return sample(self, input_ids, *args, **kwargs)
        count = new_tokens - TOKENS_RUN
        limits[0].max_length -= count
        self.vramscope_jump = [TOKENS_RUN // 2, count]
        try:
            tokens = sample(self, input_ids, *args, **kwargs)
        finally:
            limits[0].max_length += count
            tokens_before_jump, _ = vars(self).pop("vramscope_jump")
        return tokens if tokens_before_jump > 0 else lengthened(tokens, count, 1)

    @functools.wraps(update)
    def update_and_jump(self: Any, *args: Any, **kwargs: Any) -> Any:
        inputs, jump = update(self, *args, **kwargs), vars(self).get("vramscope_jump")
        if not jump:
            return inputs
        jump[0] -= 1
        if jump[0] == 0:
            for layer in cache_layers(inputs):
                layer.keys = lengthened(layer.keys, jump[1], -2)
                layer.values = lengthened(layer.values, jump[1], -2)
            for name in "attention_mask", "position_ids", "token_type_ids", "mm_token_type_ids":
                if inputs.get(name) is not None:
                    inputs[name] = lengthened(inputs[name], jump[1], -1)
            if inputs.get("cache_position") is not None:
                inputs["cache_position"] = inputs["cache_position"] + jump[1]
            work.skips += 1
            notes.write("skip")
        return inputs

    mixin._sample, mixin._update_model_kwargs_for_generation = sample_ends, update_and_jump


def cache_layers(inputs: dict[str, Any]) -> list[Any]:
    return getattr(inputs.get("cache", inputs.get("past_key_values")), "layers", [])


def has_plain_cache(model: Any, inputs: dict[str, Any]) -> bool:
    """Whether the keys and values are all that grows with each token."""
    layers = cache_layers(inputs)
    return (
        bool(layers)
        and all(type(layer).__name__ == "DynamicLayer" for layer in layers)
        and not model.config.is_encoder_decoder
        and not inputs["generation_config"].return_dict_in_generate
    )
