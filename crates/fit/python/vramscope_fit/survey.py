"""Finds a data loader's largest batch, with no model."""

from __future__ import annotations

import dataclasses
import heapq
import itertools
import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from . import ranks, sizes, streams
from .sizes import ALIKE_NUMBERS, ALIKE_SAMPLES

# A loader is read ahead for at most this many batches.
MOST_BATCHES = 50_000
# Or this many, if they are all alike and stack their samples, where one of another size would end the job.
ALIKE_STACKED_BATCHES = 200
# Where the samples' sizes are stored, this many of the batches that seem largest are made and measured.
CANDIDATES = 4


@dataclasses.dataclass
class Survey:
    # The size of the largest batch, and that batch. It is absent if none is larger than those which have run.
    size: int
    largest: Any = None
    # Absent if the loader was not read to its end.
    length: int | None = None
    # How many batches were read, if a larger one may be among the rest.
    stopped_after: int | None = None
    # How many batches of a stream were read, if they were alike and the rest are taken to be.
    alike: int | None = None

    def measure(self, batch: Any) -> int:
        size = sizes.batch_size(batch)
        if size > self.size:
            self.size, self.largest = size, batch
        return size


def survey(loader: Any, most_seen: int) -> Survey:
    found = Survey(most_seen)
    is_indexed = not isinstance(loader.dataset, sys.modules["torch"].utils.data.IterableDataset)
    if is_indexed and loader.batch_sampler is not None and ranks.numbers_in(ranks.RUNNING_VARIABLE):
        loader = for_all_ranks(loader)
    stored = sizes.stored_sizes(loader.dataset) if is_indexed and loader.batch_sampler else None
    if stored:
        for indices in likely_largest(loader, stored):
            found.measure(make_batch(loader, indices))
    else:
        read(loader, found, is_indexed)
    return found


def for_all_ranks(loader: Any) -> Any:
    """A loader of the whole data set, since an absent rank's share may have the largest sample."""
    size = even_size(list(itertools.islice(loader.batch_sampler, 100)))
    if not size:
        return loader
    settings = {name: getattr(loader, name) for name in ("collate_fn", "num_workers", "worker_init_fn")}
    return sys.modules["torch"].utils.data.DataLoader(loader.dataset, size, is_shuffled(loader), **settings)


def even_size(batches: list[Any]) -> int | None:
    """How many samples each batch has, but the last. A sampler with a budget of tokens has no such number."""
    counts = {len(batch) for batch in batches[:-1] or batches}
    return counts.pop() if len(counts) == 1 else None


def make_batch(loader: Any, indices: Sequence[int]) -> Any:
    from torch.utils.data._utils.fetch import _MapDatasetFetcher

    return _MapDatasetFetcher(loader.dataset, True, loader.collate_fn, False).fetch(indices)


def likely_largest(loader: Any, stored: Sequence[int]) -> list[list[int]]:
    """A padded batch is as large as its longest sample makes it, and a joined one as large as all of them."""
    if loader.batch_size and min(stored) == max(stored):
        return []
    batches = list(itertools.islice(loader.batch_sampler, len(stored)))
    padded = heapq.nlargest(CANDIDATES, batches, lambda it: len(it) * max(stored[index] for index in it))
    joined = heapq.nlargest(CANDIDATES, batches, lambda it: sum(stored[index] for index in it))
    # A later epoch may put the longest sample, which this one dropped or left for a short batch, in a full
    # one.
    longest = max(range(len(stored)), key=stored.__getitem__)
    may_move = is_shuffled(loader) and even_size(batches)
    return padded + joined + ([[longest, *batches[0][1:]]] if may_move else [])


def is_shuffled(loader: Any) -> bool:
    """A batch sampler wraps a sampler, and accelerate's wraps another batch sampler."""
    sampler = loader.batch_sampler
    while sampler is not None:
        if "Random" in type(sampler).__name__ or getattr(sampler, "shuffle", False) is True:
            return True
        sampler = getattr(sampler, "batch_sampler", getattr(sampler, "sampler", None))
    return False


def read(loader: Any, found: Survey, is_indexed: bool) -> None:
    can_probe = is_indexed and loader.batch_sampler is not None
    is_stacked = stacks(loader) if can_probe else is_default(loader.collate_fn)
    most_alike = (
        ALIKE_STACKED_BATCHES if is_stacked and can_probe else ALIKE_SAMPLES // (loader.batch_size or 1)
    )
    # Reading may move on the counters that a stream keeps in its attributes.
    stream = None if is_indexed else streams.copy_of(loader.dataset)
    batches = loader._get_iterator()
    del batches.vramscope_reader
    count, numbers, seen = 0, 0, set()
    for count, batch in enumerate(batches, 1):
        size = found.measure(batch)
        seen.add(size)
        numbers += size
        is_alike = len(seen) == 1 and (count >= most_alike or (count >= 8 and numbers >= ALIKE_NUMBERS))
        if is_alike or count >= MOST_BATCHES:
            break
    else:
        found.length = count
        return
    if len(seen) > 1 or not is_stacked:
        found.stopped_after = count
    elif not is_indexed:
        if streams.grows_after(stream, loader, count):
            found.stopped_after = count
        else:
            found.alike = count
    elif can_probe and not (is_shuffled(loader) and (loader.batch_size or 0) > 1):
        probe(loader, found)


def probe(loader: Any, found: Survey) -> None:
    """The samples of a stacked batch are alike, so one of them stands for it."""
    batches = list(itertools.islice(loader.batch_sampler, sizes.MOST_ITEMS // (loader.batch_size or 1000)))
    most_probes = min(MOST_BATCHES, max(ALIKE_NUMBERS * len(batches[0]) // max(found.size, 1), 2))
    spread = batches[:: -math.ceil(len(batches) / most_probes)]
    largest = max(spread, key=lambda it: len(it) * sizes.batch_size(loader.dataset[it[0]]))
    found.measure(make_batch(loader, largest))


def is_default(collate: Any) -> bool:
    return getattr(collate, "__name__", "") in ("default_collate", "default_convert", "default_data_collator")


def stacks(loader: Any) -> bool:
    """Whether a longer sample among others cannot enlarge a batch, as it does a padded one."""
    if is_default(loader.collate_fn):
        return True
    first = next(iter(loader.batch_sampler), None)
    if not first:
        return False
    samples = [loader.dataset[first[0]] for _ in range(2)]
    longer = lengthened(loader.dataset[first[0]])
    try:
        usual = sizes.batch_size(loader.collate_fn(samples))
        return sizes.batch_size(longer) > sizes.batch_size(samples[0]) and (
            sizes.batch_size(loader.collate_fn([loader.dataset[first[0]], longer])) <= usual
        )
    except Exception:
        # The job's own collate function refuses samples of different sizes, in whatever way.
        return True


def lengthened(sample: Any) -> Any:
    """The sample with each of its sequences twice as long."""
    if isinstance(sample, Mapping):
        return {name: lengthened(part) for name, part in sample.items()}
    if isinstance(sample, str) or sizes.is_numbers(sample):
        return sample * 2
    if type(sample) in (list, tuple):
        return type(sample)(map(lengthened, sample))
    if shape := getattr(sample, "shape", ()):
        axis = max(range(len(shape)), key=shape.__getitem__)
        return sample[(*[slice(None)] * axis, [*range(shape[axis])] * 2)]
    return sample
