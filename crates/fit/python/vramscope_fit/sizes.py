"""Measures the job's data on the host, to find its largest items without running the model on each."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

# A shorter text may be a label or the name of a file, whose length says nothing of a batch.
SHORTEST_TEXT = 256
# A data set that is in memory is measured up to this many items.
MOST_ITEMS = 20_000_000

# Samples that are all alike are read until there are this many, or they hold this many numbers.
ALIKE_SAMPLES, ALIKE_NUMBERS = 1 << 18, 1 << 27

# Whether a loader is making a batch. What its data set counts and looks up meanwhile is not the loop's own
# doing.
is_fetching = False


@contextlib.contextmanager
def fetching() -> Iterator[None]:
    global is_fetching
    outer, is_fetching = is_fetching, True
    try:
        yield
    finally:
        is_fetching = outer


def is_numbers(item: Any) -> bool:
    return type(item) is list and len(item) > 8 and type(item[0]) is type(item[-1]) is int


def parts_of(item: Any) -> Iterator[Any]:
    if isinstance(item, Mapping):
        item = list(item.values())
    elif dataclasses.is_dataclass(item) and not isinstance(item, type):
        item = [getattr(item, field.name, None) for field in dataclasses.fields(item)]
    elif type(item).__module__.startswith("torch_geometric.") and hasattr(item, "to_dict"):
        item = list(item.to_dict().values())
    if isinstance(item, (list, tuple)) and not is_numbers(item):
        for inner in item:
            yield from parts_of(inner)
    else:
        yield item


def size_of(part: Any) -> int:
    if isinstance(part, (str, bytes, list)):
        return len(part)
    shape = getattr(part, "shape", ())
    return math.prod(shape) if isinstance(shape, tuple) else 1


def is_array(part: Any) -> bool:
    return isinstance(part, list) or bool(getattr(part, "shape", ()))


def is_data(part: Any) -> bool:
    """A loop over anything else, such as parameters or modules, does something different for each."""
    if isinstance(part, sys.modules["torch"].nn.Parameter):
        return False
    return part is None or isinstance(part, (int, float, str, bytes, list)) or hasattr(part, "__array__")


def batch_size(batch: Any) -> int:
    """Where a batch has arrays, its text is only their names."""
    parts = list(parts_of(batch))
    return sum(map(size_of, list(filter(is_array, parts)) or parts))


def stored_sizes(items: Any) -> Sequence[int] | None:
    """The size of every item of a data set, if that can be read without running the job's own code."""
    kind = f"{type(items).__module__}.{type(items).__name__}"
    if kind == "torch.utils.data.dataset.Subset":
        whole = stored_sizes(items.dataset)
        return whole and [whole[index] for index in items.indices]
    if kind in ("torch.Tensor", "torch.utils.data.dataset.TensorDataset"):
        return [1] * len(items) if len(items) <= MOST_ITEMS else None
    if kind == "datasets.arrow_dataset.Dataset":
        return arrow_sizes(items)
    if type(items) not in (list, tuple) or not 0 < len(items) <= MOST_ITEMS:
        return None
    found = list(map(batch_size, items))
    has_arrays = any(map(is_array, parts_of(items[0])))
    has_text = any(isinstance(part, str) for part in parts_of(items[0]))
    return found if has_arrays or (has_text and max(found) >= SHORTEST_TEXT) else None


def is_data_set(items: Any) -> bool:
    is_kind = isinstance(items, sys.modules["torch"].utils.data.Dataset) or hasattr(items, "column_names")
    return is_kind and hasattr(type(items), "__len__")


def sizes_on_host(items: Any) -> Sequence[int] | None:
    """Of the samples of a list or a data set, as far as they are worth reading."""
    if type(items) in (list, tuple):
        is_on_host = all(is_data(part) and not getattr(part, "is_cuda", False) for part in parts_of(items[0]))
        return stored_sizes(items) if is_on_host else None
    if stored := stored_sizes(items):
        return stored
    found, numbers = [], 0
    with fetching():
        while len(found) < min(len(items), ALIKE_SAMPLES) and numbers < ALIKE_NUMBERS:
            found.append(batch_size(items[len(found)]))
            numbers += found[-1]
    return found


def arrow_sizes(rows: Any) -> Sequence[int] | None:
    """For the `datasets` library. A transform, or a column of pictures or sound, hides the sizes."""
    import pyarrow.compute

    if rows.format["type"] == "custom" or not 0 < len(rows) <= MOST_ITEMS:
        return None
    columns = [rows.data.column(name) for name in rows.format["columns"] or rows.column_names]
    if any(pyarrow.types.is_struct(column.type) for column in columns):
        return None
    lists = [column for column in columns if hasattr(column.type, "value_type")]
    if not lists or any(pyarrow.types.is_nested(column.type.value_type) for column in lists):
        return None
    lengths = sum(pyarrow.compute.list_value_length(column).fill_null(0).to_numpy() for column in lists)
    order = rows._indices
    return (lengths if order is None else lengths[order.column(0).to_numpy()]).tolist()


@dataclasses.dataclass
class Largest:
    positions: list[int] = dataclasses.field(default_factory=list)
    sizes_differ: bool = False


def largest_from(items: Any, start: int, stride: int) -> Largest:
    """For a loop that takes `stride` items at a time: the largest item, and the largest run of them.

    A whole number may be a length, so it is measured by its value.
    """
    if stride < 1 or start < 0:
        return Largest()
    is_list = type(items) in (list, tuple)
    if getattr(items, "ndim", 0) == 1 and not getattr(items, "is_cuda", False) and "int" in str(items.dtype):
        return Largest([int(items.argmax())] if stride == 1 else [])
    if is_list and items and all(type(item) is int for item in items):
        return Largest([items.index(max(items))] if stride == 1 else [])
    found = list(map(batch_size, items)) if is_list else stored_sizes(items)
    if not found or min(found) == max(found):
        return Largest()
    starts = range(start % stride, len(found), stride)
    fullest = max(starts, key=lambda at: sum(found[at : at + stride]), default=0)
    return Largest([found.index(max(found)), fullest], sizes_differ=True)
