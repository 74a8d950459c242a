"""The results of a lane's last batches, for tasks that were sent before those results existed."""

from typing import Any

from passport.cluster.lanes.inputs import InputMissingError
from passport.cluster.lanes.watchdog import Progress
from passport.cluster.tasks import messages as wire
from passport.cluster.tasks.values import Packed

_BATCHES = 6  # more than a lane holds at a time


class RecentResults:
    def __init__(self) -> None:
        self._batches: dict[bytes, tuple[list[wire.Receipt], dict[int, Packed]]] = {}

    def begin(self, progress: Progress) -> None:
        self._batches[progress.batch.key] = progress.receipts, progress.large
        if len(self._batches) > _BATCHES:
            self._batches.pop(next(iter(self._batches), b""), None)

    def clear(self) -> None:
        """Any thread may call it. A task whose input is dropped here is simply sent again."""
        self._batches = {}

    def find(self, local: wire.Local) -> Any:
        """The result, in the form of an argument."""
        batch_key, index = wire.split_key(local.key)
        receipts, large = self._batches.get(batch_key, ([], {}))
        if index < len(receipts):
            outcome, payload, _, _, size_bytes, _ = receipts[index]
            if outcome == wire.VALUE:
                return payload
            if packed := large.get(index):
                return packed
            ref = payload[1] if outcome == wire.PARKED else local.slot if outcome == wire.IN_SLOT else None
            if ref is not None:
                return wire.Stored(ref, local.key, size_bytes, False)
        raise InputMissingError(local.key, False)
