"""Each parameter's entry of optimizer state: in host memory, and as another rank reads it."""

import json
import sys
import threading
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch

Entry = dict[str, Any]


class Parked(NamedTuple):
    """An entry in host memory."""

    values: Entry
    on_device: frozenset[str]

    def restored(self, device: torch.device) -> Entry:
        return {key: v.to(device) if key in self.on_device else v for key, v in self.values.items()}


def park(entry: Entry, copies: bool = False) -> Parked:
    tensors = {key: value for key, value in entry.items() if isinstance(value, torch.Tensor)}
    on_host = {key: tensor.to("cpu", copy=copies) for key, tensor in tensors.items()}
    return Parked(entry | on_host, frozenset(key for key, t in tensors.items() if not t.is_cpu))


def is_aliased(holder: Mapping[Any, Any], key: Any) -> bool:
    """Whether anything but `holder` refers to this value of its."""
    alone: dict[Any, Any] = {key: []}
    return sys.getrefcount(holder[key]) > sys.getrefcount(alone[key])


def is_plain(value: object) -> bool:
    """Whether JSON gives it back as it was."""
    if type(value) is list:
        return all(map(is_plain, value))
    return value is None or type(value) in (bool, int, float, str)


def can_travel(entry: object) -> bool:
    return type(entry) is dict and all(
        type(key) is str
        and (is_plain(value) or (type(value) is torch.Tensor and value.layout == torch.strided))
        for key, value in entry.items()
    )


def _encode(parked: Parked | None) -> list[torch.Tensor]:
    """A description in JSON, and then each tensor's bytes. Nothing stands for no entry."""
    if parked is None:
        return []
    fields: list[tuple[str, Any]] = []
    parts = []
    for key, value in parked.values.items():
        if not isinstance(value, torch.Tensor):
            fields.append((key, {"value": value}))
            continue
        strides = torch.empty_like(value, device="meta").stride()
        dense = value.detach() if value.stride() == strides else value.detach().clone()
        fields.append((key, {"dtype": str(value.dtype), "shape": value.shape, "strides": strides}))
        parts.append(dense.as_strided((dense.numel(),), (1,)).view(torch.uint8))
    text = json.dumps([fields, sorted(parked.on_device)])
    return [torch.frombuffer(bytearray(text, "ascii"), dtype=torch.uint8), *parts]


_DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}


def decode(parts: Sequence[torch.Tensor]) -> Parked | None:
    if not parts:
        return None
    fields, on_device = json.loads(bytes(parts[0].tolist()))
    data = iter(parts[1:])
    values = {
        key: field["value"]
        if "value" in field
        else next(data).view(_DTYPES[field["dtype"]]).as_strided(field["shape"], field["strides"])
        for key, field in fields
    }
    return Parked(values, frozenset(on_device))


def _stream_after(event: torch.Event, device: torch.device) -> torch.Stream:
    """It waits for nothing else. A busy one may be behind a collective that waits for the reader.

    torch hands out the same few streams in turn, to NCCL too, which takes other priorities.
    """
    while not (stream := torch.Stream(device, priority=-1)).query():
        pass
    stream.wait_event(event)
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
        self._written: dict[torch.device, torch.Event] = {}

    def publish(self, entries: dict[int, tuple[torch.device, Entry]]) -> None:
        devices = {device for device, _ in entries.values() if device.type != "cpu"}
        written = {each: torch.accelerator.current_stream(each).record_event() for each in devices}
        with self._lock:
            self._live, self._kept, self._written = entries, {}, written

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
                return _encode(self._kept.get(index))
            device, entry = self._live[index]
            written = self._written.get(device)
            with nullcontext() if written is None else _stream_after(written, device):
                return _encode(park(entry, copies=True))
