"""Reads a data loader ahead for its largest batch, and passes over its other batches without reading them."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import math
import sys
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from . import notes

# A loader is read ahead for at most this many batches.
MOST_BATCHES = 50_000
# Its batches are taken to be all alike if this many are, or as many as hold this many numbers.
ALIKE_BATCHES, ALIKE_NUMBERS = 2000, 1 << 27

# How many batches the job has been given.
fetches = 0
is_repeating = False
readers: weakref.WeakSet[Reader] = weakref.WeakSet()
surveys: weakref.WeakKeyDictionary[Any, Survey] = weakref.WeakKeyDictionary()


def parts_of(item: Any) -> Iterator[Any]:
    if isinstance(item, Mapping):
        item = list(item.values())
    elif dataclasses.is_dataclass(item) and not isinstance(item, type):
        item = [getattr(item, field.name, None) for field in dataclasses.fields(item)]
    elif type(item).__module__.startswith("torch_geometric."):
        item = list(item.to_dict().values())
    if isinstance(item, (list, tuple)):
        for inner in item:
            yield from parts_of(inner)
    else:
        yield item


def size_of(part: Any) -> int:
    if isinstance(part, (str, bytes)):
        return len(part)
    shape = getattr(part, "shape", ())
    return math.prod(shape) if isinstance(shape, tuple) else 1


def is_data(part: Any) -> bool:
    """A loop over anything else, such as parameters or modules, does something different for each."""
    if isinstance(part, sys.modules["torch"].nn.Parameter):
        return False
    return part is None or isinstance(part, (int, float, str, bytes)) or hasattr(part, "__array__")


def batch_size(batch: Any) -> int:
    """Where a batch has arrays, its text is only their names."""
    parts = list(parts_of(batch))
    return sum(map(size_of, [part for part in parts if hasattr(part, "shape")] or parts))


@dataclasses.dataclass
class Survey:
    # Absent if no batch is larger than those which have run.
    largest: Any = None
    # Absent if the loader was not read to its end.
    length: int | None = None


class Reader:
    """One pass over a loader."""

    def __init__(self, loader: Any) -> None:
        self.loader = weakref.ref(loader)
        self.given = 0
        self.last_fetch = 0
        self.most_seen = 0
        # Every pass starts with the largest batch, as a later epoch may train more layers.
        self.is_largest_due = loader in surveys
        self.repeated: Any = None
        readers.add(self)

    def remaining(self) -> int | None:
        loader = self.loader()
        try:
            length = len(loader)
        except (TypeError, NotImplementedError):
            length = surveys[loader].length if loader in surveys else None
        return None if length is None else max(length - self.given, 0)

    def queue_largest(self, site: tuple[Any, ...]) -> bool:
        """Returns whether there is a larger batch, which is then the next."""
        loader = self.loader()
        if loader is None or loader in surveys or self.remaining() == 0:
            return False
        notes.write("goal", "the largest batch")
        survey = surveys[loader] = Survey()
        most, sizes, numbers = self.most_seen, set(), 0
        batches = loader._get_iterator()
        del batches.vramscope_reader
        count = 0
        for count, batch in enumerate(batches, 1):
            size = batch_size(batch)
            sizes.add(size)
            numbers += size
            if size > most:
                most, survey.largest = size, batch
            if len(sizes) == 1 and (count >= ALIKE_BATCHES or (count >= 8 and numbers >= ALIKE_NUMBERS)):
                break
            if count >= MOST_BATCHES:
                why = f"this loop's batches vary in size, and only the first {count:,} were read"
                notes.write("unreached", *site[:2], f"{why}. To settle it, pad them all to the longest")
                break
        else:
            survey.length = count
        self.is_largest_due = survey.largest is not None
        return self.is_largest_due

    def give(self, batch: Any) -> Any:
        global fetches
        fetches += 1
        self.given, self.last_fetch = self.given + 1, fetches
        if is_repeating:
            self.repeated = batch
            return copy.copy(batch)
        if self.is_largest_due:
            self.is_largest_due = False
            survey = surveys.get(self.loader() or self)
            if survey and survey.largest is not None:
                batch = copy.deepcopy(survey.largest)
        self.most_seen = max(self.most_seen, batch_size(batch))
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
        return reader.give(fetch(self) if reader.repeated is None else reader.repeated)

    base.__init__, base._reset, base.__next__ = start, start_again, give
