"""What is changed in the libraries that load, shard or serve a model. Each has a file."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from . import compiled, deepspeed, hub, ray, triton, vllm

ADAPTERS: dict[str, Callable[[Any], None]] = {
    **compiled.ADAPTERS,
    **deepspeed.ADAPTERS,
    **hub.ADAPTERS,
    **ray.ADAPTERS,
    **triton.ADAPTERS,
    **vllm.ADAPTERS,
}
