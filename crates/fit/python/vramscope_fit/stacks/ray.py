"""Ray runs as a local cluster, whose workers it starts and ends by itself."""

from __future__ import annotations

import functools
from typing import Any

from .. import notes


def mark_workers(module: Any) -> None:
    """A worker waits for calls until Ray kills it. A call that is cut short fails in its caller."""
    main_loop = module.Worker.main_loop

    @functools.wraps(main_loop)
    def mark_and_loop(worker: Any) -> None:
        notes.write("serves-calls")
        main_loop(worker)

    module.Worker.main_loop = mark_and_loop


def skip_cloud_probe(module: Any) -> None:
    """Ray asks the clouds' metadata servers where it runs, even with its usage statistics turned off."""
    module.get_cloud_from_metadata_requests = lambda: "unknown"


def skip_tpu_probe(module: Any) -> None:
    module._get_tpu_metadata = lambda key: None


ADAPTERS = {
    "ray._common.usage.usage_lib": skip_cloud_probe,
    "ray._private.accelerators.tpu": skip_tpu_probe,
    "ray._private.usage.usage_lib": skip_cloud_probe,
    "ray._private.worker": mark_workers,
}
