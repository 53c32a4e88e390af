"""The state that this rank owns, as other ranks read it."""

import threading
from collections.abc import Iterable
from contextlib import nullcontext

import torch

from gradplan._sharding.entries import Entry, Parked, encode, park


def _idle_stream(device: torch.device) -> torch.Stream:
    """A busy one may be behind a collective that waits for the reader.

    torch hands out the same few streams in turn, to NCCL too, which takes other priorities.
    """
    while not (stream := torch.Stream(device, priority=-1)).query():
        pass
    return stream


class Share:
    """Readers get the state as the latest sharded step left it.

    Another rank may be saving while this one's script has gone on to change or drop its state. So
    an entry is copied to the host before the script gets at it.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._live: dict[int, tuple[torch.device, Entry]] = {}
        self._kept: dict[int, Parked] = {}

    def publish(self, entries: dict[int, tuple[torch.device, Entry]]) -> None:
        with self._lock:
            self._live, self._kept = entries, {}

    def keep(self, indices: Iterable[int] | None = None) -> None:
        with self._lock:
            for index in list(self._live) if indices is None else indices:
                if live := self._live.get(index):
                    self._kept[index] = park(live[1], copies=True)
                    del self._live[index]

    def answer(self, index: int) -> list[torch.Tensor]:
        """Runs on a thread of the runtime's."""
        with self._lock:
            if index not in self._live:
                return encode(self._kept.get(index))
            device, entry = self._live[index]
            with nullcontext() if device.type == "cpu" else _idle_stream(device):
                return encode(park(entry, copies=True))
