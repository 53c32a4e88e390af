"""What stands in for `optimizer.state` while some of it is not on this rank's device."""

import weakref
from collections import defaultdict
from collections.abc import Iterator, MutableMapping
from typing import Any, NamedTuple

import torch

from gradplan import _native
from gradplan._sharding.entries import Entry, Parked, Share, decode, is_aliased, park


class Owned(NamedTuple):
    number: int
    rank: int


class ShardedState(MutableMapping[Any, Entry]):
    """Acts as the whole state. It fetches another rank's entry when that is first read.

    What it has fetched or loaded stays in host memory until the next step, so that a change to it
    can be read back. It is on the device only while the script holds it, up to the next forward.
    """

    def __init__(self, entries: MutableMapping[Any, Entry]) -> None:
        self.entries = entries
        """Those that are where the optimizer expects them."""
        self.parked: dict[Any, Parked | None] = {}
        """None stands for an entry that is known not to exist."""
        self.owners: dict[torch.Tensor, Owned] = {}
        self.shards: _native.OptimizerShards | None = None
        self.share = Share()
        self.is_for_saving = False
        """Makes the next `items` give copies in host memory."""
        self._fetched: dict[Any, None] = {}
        weakref.finalize(self, self.share.keep).atexit = False

    def is_foreign(self, key: Any) -> bool:
        owned = self.owners.get(key)
        return owned is not None and self.shards is not None and owned.rank != self.shards.rank()

    def _fetch(self, key: Any) -> Parked | None:
        if key in self.parked or not self.is_foreign(key):
            return self.parked.get(key)
        assert self.shards
        if not key.is_cpu:  # Once the new weights are here, each owner has finished its step.
            torch.accelerator.synchronize(key.device)
        number, rank = self.owners[key]
        return decode(self.shards.ask(rank, number))

    def _touch(self, key: Any) -> None:
        """Call before the script gets at an entry."""
        if owned := self.owners.get(key):
            self.share.keep([owned.number])
        if self.is_foreign(key):
            self._fetched.pop(key, None)
            self.park_fetched(unless_held=True)
            self._fetched[key] = None

    def _is_held(self, key: Any) -> bool:
        if is_aliased(self.entries, key):
            return True
        entry = self.entries[key]
        return any(torch.is_tensor(entry[name]) and is_aliased(entry, name) for name in entry)

    def park_fetched(self, unless_held: bool = False) -> None:
        for key in list(self._fetched):
            if key not in self.entries or not (unless_held and self._is_held(key)):
                del self._fetched[key]
                self.park_all([key] if key in self.entries else [])

    def get(self, key: Any, default: Any = None) -> Any:
        self._touch(key)
        if key not in self.entries:
            if (parked := self._fetch(key)) is None:
                return default
            self.entries[key] = parked.restored(key.device)
            self.parked.pop(key, None)
        return self.entries[key]

    def __getitem__(self, key: Any) -> Entry:
        entry: Entry | None = self.get(key)
        if entry is None:
            entry = self[key] = {}
        return entry

    def __setitem__(self, key: Any, entry: Entry) -> None:
        self._touch(key)
        self.parked.pop(key, None)
        self.entries[key] = entry

    def __delitem__(self, key: Any) -> None:
        if key not in self:
            raise KeyError(key)
        self._touch(key)
        self.entries.pop(key, None)
        self.parked[key] = None

    def __contains__(self, key: Any) -> bool:
        if key in self.entries:
            return True
        return self.parked[key] is not None if key in self.parked else self.is_foreign(key)

    def __iter__(self) -> Iterator[Any]:
        known = dict.fromkeys([*self.owners, *self.parked, *self.entries])
        return iter([key for key in known if key in self])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def pop(self, key: Any, *default: Any) -> Any:
        if key not in self:
            return dict[Any, Any]().pop(key, *default)
        return super().pop(key)

    def setdefault(self, key: Any, default: Any = None) -> Any:
        if self.get(key) is None:
            self[key] = default
        return self.get(key, default)

    def clear(self) -> None:
        for key in self:
            del self[key]

    def items(self) -> Any:
        if not self.is_for_saving:
            return super().items()
        self.is_for_saving = False
        return [(key, entry) for key in self if (entry := self._on_host(key)) is not None]

    def _on_host(self, key: Any) -> Any:
        if not isinstance(key, torch.Tensor):
            return self.entries[key]
        parked = park(self.entries[key], copies=True) if key in self.entries else self._fetch(key)
        return parked and dict(parked.values)

    def copy(self) -> defaultdict[Any, Entry]:
        return defaultdict(dict, self.items())

    def __reduce__(self) -> Any:
        return self.copy().__reduce__()

    def __repr__(self) -> str:
        return repr(self.copy())

    def park_all(self, keys: list[Any]) -> None:
        for key in keys:
            self.parked[key] = park(self.entries.pop(key))

    def replace(self, entries: MutableMapping[Any, Entry], aside: dict[Any, Parked]) -> None:
        """Takes a state that was loaded. `aside` is the part that was kept off the device."""
        self.share.keep()
        self.entries.clear()
        self.entries, self._fetched = entries, {}
        self.parked = {key: aside.get(key) for key in self.owners if self.is_foreign(key)}
        self.park_all([key for key in entries if self.is_foreign(key)])

    def begin_step(self, owners: dict[torch.Tensor, Owned]) -> None:
        """Leaves it with this rank's entries, all on the device."""
        absent = [key for key in owners if key.grad is None and key not in self]
        self.owners, self._fetched = owners, {}
        self.parked = {key: v for key, v in self.parked.items() if not self.is_foreign(key)}
        self._drop_foreign()
        self._restore_parked()
        self.parked = dict.fromkeys(filter(self.is_foreign, absent))
        self.publish()  # In case the step raises.

    def _drop_foreign(self) -> None:
        for key in [key for key in self.entries if self.is_foreign(key)]:
            del self.entries[key]

    def publish(self) -> None:
        self._drop_foreign()  # An optimizer may make empty ones.
        own = {key: self.entries[key] for key in self.owners if key in self.entries}
        self.share.publish({self.owners[key].number: (key.device, own[key]) for key in own})

    def made_whole(self) -> MutableMapping[Any, Entry]:
        """Other ranks can still read this one's share as it is now."""
        self.share.keep()
        self.parked |= {key: self._fetch(key) for key in self.owners if key not in self.entries}
        self._restore_parked()
        self.owners = {}
        return self.entries

    def _restore_parked(self) -> None:
        for key in list(self.parked):
            if parked := self.parked[key]:
                self.entries[key] = parked.restored(key.device)
            del self.parked[key]
