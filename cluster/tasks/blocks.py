"""In a lane: from the blocks of a Ray Dataset to a batch, and back."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import ray

from passport.model.errors import UsageError

FORMATS = ("numpy", "pandas", "pyarrow")
Cuts = list[tuple[Any, int, int]]  # a block's reference, and a range of its rows


def _concatenate(blocks: list[Any]) -> Any:
    from ray.data.block import BlockAccessor

    if len({type(block) for block in blocks}) > 1:
        blocks = [BlockAccessor.for_block(block).to_arrow() for block in blocks]
    if len(blocks) == 1:
        return blocks[0]
    builder = BlockAccessor.for_block(blocks[0]).builder()
    for block in blocks:
        builder.add_block(block)
    return builder.build()


def gather(cuts: Cuts, batch_format: str) -> Any:
    from ray.data.block import BlockAccessor

    blocks = map(BlockAccessor.for_block, ray.get([ref for ref, _, _ in cuts]))
    pieces = [block.slice(*cut[1:], copy=True) for block, cut in zip(blocks, cuts, strict=True)]
    return BlockAccessor.for_block(_concatenate(pieces)).to_batch_format(batch_format)


def to_block(batch: Any) -> Any:
    from ray.data.block import BlockAccessor

    if isinstance(batch, Iterator):
        return _concatenate([to_block(each) for each in batch] or [to_block({})])
    if not isinstance(batch, Mapping) and not hasattr(batch, "columns"):
        raise UsageError(
            "a function on a Dataset must return a dict of columns, a DataFrame or a pyarrow Table, "
            f"not a {type(batch).__name__}"
        )
    return BlockAccessor.batch_to_block(batch)


def apply(batch_format: str, body: Callable[..., Any], *args: Any) -> Any:
    *state, cuts = args
    return to_block(body(*state, gather(cuts, batch_format)))
