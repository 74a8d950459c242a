"""A task as the scheduler sees it."""

from typing import NamedTuple


class Source(NamedTuple):
    """One large input, and who has it already."""

    size_bytes: int
    nodes: frozenset[str] = frozenset()  # Ray's ids; empty if every node is equally far from it
    gpus: frozenset[str] = frozenset()
    reused: bool = False  # other tasks read it too, and share the cost of moving it
    on_card: bool = False  # only its GPU has it: any other device needs a download first


class Work(NamedTuple):
    function: str = ""
    code_hash: str = ""
    kernel_class: str | None = None
    dtype: str = "float32"
    size: float | None = None  # in the class's unit
    sources: tuple[Source, ...] = ()
    devices: tuple[str, ...] = ("cpu",)  # the kinds that it has code for
    needs_cupy: bool = False  # on a GPU
    forced: str | None = None  # "cpu", "gpu" or a device's id
    avoid: frozenset[str] = frozenset()  # devices that ran out of memory under it
    cores: int = 1
    memory_bytes: int = 0
    solo: bool = False  # never shares a call to a lane, or queues behind one
    priority: int = 0  # higher goes first
    reader: "Work | None" = None  # the most urgent task that waits for its result, if any
    consumes: bool = False  # it is among the last readers of a large result
    is_mixed: bool = False  # its name covers unlike work, so long runs say nothing against a device

    @property
    def input_bytes(self) -> int:
        return sum(source.size_bytes for source in self.sources)
