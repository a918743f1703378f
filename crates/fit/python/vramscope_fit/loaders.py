"""Reads a data loader ahead for its largest batch, and passes over its other batches without reading them."""

from __future__ import annotations

import contextlib
import copy
import functools
import weakref
from collections.abc import Iterator
from typing import Any

from . import notes, sizes
from .survey import Survey, survey

# How many batches the job has been given.
fetches = 0
is_repeating = False
readers: weakref.WeakSet[Reader] = weakref.WeakSet()
surveys: weakref.WeakKeyDictionary[Any, Survey] = weakref.WeakKeyDictionary()


class Reader:
    """One pass over a loader."""

    def __init__(self, loader: Any) -> None:
        # An iterator does not hold its loader, which may have no other owner.
        self.loader = loader
        self.given = 0
        self.last_fetch = 0
        self.most_seen = 0
        # Every pass starts with the largest batch, as a later epoch may train more layers.
        self.is_largest_due = loader in surveys
        self.repeated: Any = None
        readers.add(self)

    def remaining(self) -> int | None:
        loader = self.loader
        try:
            length = len(loader)
        except (TypeError, NotImplementedError):
            length = surveys[loader].length if loader in surveys else None
        return None if length is None else max(length - self.given, 0)

    def has_larger_batch(self, site: tuple[Any, ...]) -> bool:
        """Whether reading ahead finds one, or has."""
        loader = self.loader
        if loader not in surveys and self.remaining() != 0:
            notes.write("goal", "the largest batch")
            with sizes.fetching():
                found = surveys[loader] = survey(loader, self.most_seen)
            if read := found.stopped_after:
                why = f"this loop's batches can vary in size, and only the first {read:,} were read"
                notes.write("unreached", *site[:2], f"{why}. To settle it, pad them all to the longest")
            elif found.alike:
                notes.write("alike", *site[:2], found.alike)
        return loader in surveys and surveys[loader].largest is not None

    def give(self, batch: Any) -> Any:
        global fetches
        fetches += 1
        self.given, self.last_fetch = self.given + 1, fetches
        if is_repeating:
            self.repeated = batch
            return copy.copy(batch)
        found = surveys.get(self.loader) if self.is_largest_due else None
        self.is_largest_due = False
        if found and found.largest is not None and sizes.batch_size(batch) < found.size:
            batch = copy.deepcopy(found.largest)
        self.most_seen = max(self.most_seen, sizes.batch_size(batch))
        return batch


def read_since(fetch: int) -> list[Reader]:
    return [reader for reader in readers if reader.last_fetch > fetch] if fetches > fetch else []


@contextlib.contextmanager
def repeating() -> Iterator[None]:
    """Meanwhile each loader gives one batch again and again."""
    global is_repeating
    is_repeating = True
    try:
        yield
    finally:
        is_repeating = False
        for reader in readers:
            reader.repeated = None


def watch(module: Any) -> None:
    base = module._BaseDataLoaderIter
    initialise, reset, fetch = base.__init__, base._reset, base.__next__

    @functools.wraps(initialise)
    def start(self: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
        self.vramscope_reader = Reader(loader)
        initialise(self, loader, *args, **kwargs)

    @functools.wraps(reset)
    def start_again(self: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
        self.vramscope_reader = Reader(loader)
        reset(self, loader, *args, **kwargs)

    @functools.wraps(fetch)
    def give(self: Any) -> Any:
        reader = getattr(self, "vramscope_reader", None)
        if reader is None:
            return fetch(self)
        if reader.given > self._num_yielded and reader.remaining() == 0:
            raise StopIteration
        if reader.repeated is not None:
            return reader.give(reader.repeated)
        with sizes.fetching():
            return reader.give(fetch(self))

    base.__init__, base._reset, base.__next__ = start, start_again, give
