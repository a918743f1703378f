"""Which simulated tensors have values, and how to reach them.

Simulated GPU memory is the host's. So a tensor's values are kept in its own bytes, where every view of it and
every copy finds them, and only their certainty is kept here, for each storage.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from .stacks import weights

# ABSENT bytes mean nothing, and KNOWN ones are what a GPU would have. The rest were worked out from made-up
# values: ROUNDED from floats, so that they could be of any size; ROUTED from a router's choice of experts;
# and GUESSED from anything else.
ABSENT, ROUNDED, ROUTED, GUESSED, KNOWN = range(5)

# Larger tensors are computed only if a size depends on them, by recipes.py.
# Integers and masks decide shapes and branches. Large tensors of floats are weights and activations.
MOST_INTEGERS = 1 << 22
MOST_FLOATS = 1 << 17
# Lists of indices, such as a graph's edges, and their masks. Attention's masks have more dimensions.
MOST_INDICES = 1 << 26
# It is a valid probability, and it has a logarithm and a reciprocal.
SOME_FLOAT = 0.5

CPU = torch.device("cpu")
address_of = torch._C._storage_address

# By the storage's address, which the weak reference keeps from being used again.
certainties: dict[int, tuple[int, StorageWeakRef]] = {}
# Storages that were made blank and not used since, as the output of a custom kernel is, and whether each is a
# mask.
blank: dict[int, bool] = {}
sweep_at = 1024


def is_float(tensor: Tensor) -> bool:
    return tensor.dtype.is_floating_point or tensor.dtype.is_complex


def is_small(tensor: Tensor) -> bool:
    if is_float(tensor):
        return tensor.numel() <= MOST_FLOATS
    is_list = tensor.dtype in (torch.int64, torch.bool) and tensor.numel() <= 4 * max(tensor.shape, default=1)
    return tensor.numel() <= (MOST_INDICES if is_list else MOST_INTEGERS)


def certainty(tensor: Tensor) -> int:
    if not tensor.is_cuda:
        return ABSENT if weights.is_absent(tensor) else KNOWN
    entry = certainties.get(address_of(tensor))
    return entry[0] if entry else ABSENT if tensor.numel() else KNOWN


def mark(tensor: Tensor, new: int) -> None:
    global sweep_at
    if new == ABSENT:
        certainties.pop(address_of(tensor), None)
        return
    certainties[address_of(tensor)] = new, StorageWeakRef(tensor.untyped_storage())
    if len(certainties) > sweep_at:
        for address, (_, reference) in list(certainties.items()):
            if reference.expired():
                certainties.pop(address, None)
                blank.pop(address, None)
        sweep_at = 1024 + 2 * len(certainties)


def certainty_from(inputs: list[Tensor]) -> int:
    """Of values that were worked out from these, with made-up ones in place of those that are absent."""
    return min((certainty(tensor) or GUESSED for tensor in inputs), default=KNOWN)


def mark_blank(tensor: Tensor) -> None:
    blank[address_of(tensor)] = tensor.dtype == torch.bool


def doubt_blanks() -> None:
    """Another library's kernel may have written to them.

    Such a mask may select anything, as that of NMS does.
    """
    while blank:
        address, is_mask = blank.popitem()
        entry = certainties.pop(address, None)
        if entry and not is_mask:
            certainties[address] = GUESSED, entry[1]


def is_whole(tensor: Tensor) -> bool:
    return tensor.numel() * tensor.element_size() >= tensor.untyped_storage().nbytes()


def span(tensor: Tensor) -> int:
    """The bytes from its first item to the end of its last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return tensor.numel() and (1 + sum((size - 1) * stride for size, stride in steps)) * tensor.element_size()


def on_host(tensor: Tensor) -> Tensor:
    """A CPU tensor over the same bytes."""
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=CPU)
    storage = torch._C._construct_storage_from_data_pointer(tensor.data_ptr(), CPU, span(tensor))
    return torch.empty(0, dtype=tensor.dtype, device=CPU).set_(storage, 0, tensor.shape, tensor.stride())


def values(tensor: Tensor) -> Tensor:
    """A tensor's values on the CPU. Made-up masks select everything, which takes the most memory."""
    if not tensor.is_cuda:
        return tensor
    if certainty(tensor) != ABSENT:
        return on_host(tensor)
    value = SOME_FLOAT if is_float(tensor) else tensor.dtype == torch.bool
    return torch.full((), value, dtype=tensor.dtype, device=CPU).expand(tensor.shape)


def tensors_in(items: Iterable[Any]) -> list[Tensor]:
    found = []
    for item in items:
        if isinstance(item, Tensor):
            found.append(item)
        elif isinstance(item, (list, tuple)):
            found += [inner for inner in item if isinstance(inner, Tensor)]
    return found


def moved_to_host(item: Any) -> Any:
    if isinstance(item, Tensor):
        return values(item)
    if isinstance(item, (list, tuple)):
        return [moved_to_host(inner) for inner in item]
    if isinstance(item, torch.device):
        return CPU
    return None if isinstance(item, torch.Generator) else item
