"""What the API returns: plain data, which refers to no tensor and can be pickled."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass


@dataclass(frozen=True, repr=False)
class _Printable:
    _text: str
    _html: str

    def __repr__(self) -> str:
        return self._text

    def _repr_html_(self) -> str:
        return self._html


@dataclass(frozen=True)
class Process:
    """One process on one GPU, as the driver sees it."""

    pid: int
    name: str | None
    role: str | None
    bytes: int | None
    marks: tuple[str, ...]
    is_this_process: bool


@dataclass(frozen=True)
class Gpu:
    """One GPU. The last three fields are this process's, and are None unless PyTorch uses this GPU here."""

    device: str
    name: str
    total_bytes: int | None
    used_bytes: int | None
    free_bytes: int | None
    processes: tuple[Process, ...]
    torch_device: str | None
    allocated_bytes: int | None
    reserved_bytes: int | None


@dataclass(frozen=True, repr=False)
class Usage(_Printable):
    """The machine's GPUs, in nvidia-smi's order. `notices` say what could not be seen."""

    gpus: tuple[Gpu, ...]
    notices: tuple[str, ...]


@dataclass(frozen=True)
class Line:
    """A line that allocated some of a holder's tensors."""

    file: str
    line: int
    source: str | None
    bytes: int


@dataclass(frozen=True)
class Part:
    """Those of a holder's storages that are held in the same way."""

    path: str
    bytes: int


@dataclass(frozen=True)
class Holder:
    """All that one name holds on one device. It has `lines` only under `vramscope run`.

    `path` is that of the largest of its `parts`.
    """

    path: str
    device: str
    bytes: int
    storages: int
    lines: tuple[Line, ...]
    parts: tuple[Part, ...] = ()


@dataclass(frozen=True, repr=False)
class Holders(_Printable):
    """Holders, largest first. `total_bytes` is by device, and counts those that are not listed too."""

    _largest: tuple[Holder, ...]
    total_bytes: Mapping[str, int]
    notices: tuple[str, ...]

    def __len__(self) -> int:
        return len(self._largest)

    def __iter__(self) -> Iterator[Holder]:
        return iter(self._largest)

    def __getitem__(self, index: int) -> Holder:
        return self._largest[index]


@dataclass(frozen=True, repr=False)
class Release(_Printable):
    """What went back to the driver, or why nothing did, and the largest holders of what is left."""

    returned_bytes: int | None
    refusal: str | None
    holders: tuple[Holder, ...]
