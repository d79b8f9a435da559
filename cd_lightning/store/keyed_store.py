"""Costly tensors on disk, each found by a hash of what it was computed from.

docs/reference/cache.md has the format.
"""

import hashlib
import json
import logging
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Generic, TypeVar

import safetensors.torch
import torch
from filelock import FileLock
from torch import Tensor

from cd_lightning.base.devices import large_empty
from cd_lightning.base.files import unreadable, write_whole
from cd_lightning.config.errors import InputError
from cd_lightning.store import inventory, shards
from cd_lightning.store.stored_states import Place, StoredStates

FORMAT = 1
SHARD_SECONDS = 5.0
SHARD_BYTES = 2**26
LOCK_SECONDS = 2.0
Item = TypeVar("Item")

log = logging.getLogger(__name__)


class KeyedStore(Generic[Item]):
    """A tensor of [layers, width] for each item, such as a prompt, in checksummed shards.

    Shards never change, so any number of runs can read and add at the same time. Each run verifies
    a shard once, when it first needs it.

    Args:
        facts: Everything that the tensors depend on beside their items. It names the folder.
        digest: Gives a hash of an item's whole content, of at least 16 bytes.
    """

    def __init__(
        self,
        root: Path,
        facts: Mapping[str, object],
        layers: int,
        dtype: torch.dtype,
        digest: Callable[[Item], bytes],
    ) -> None:
        self.root = root
        self._facts = json.dumps({"format": FORMAT, **facts}, sort_keys=True).encode()
        name = hashlib.sha256(self._facts).hexdigest()[:32]
        self.folder = root / inventory.STATES / f"v{FORMAT}" / name
        self._layers = layers
        self._dtype = dtype
        self._digest = digest
        self._wanted: set[bytes] = set()  # Only keys that were asked for are indexed.
        self._seen: set[Path] = set()  # The shards that were searched for all wanted keys.
        self._places: dict[bytes, Place] = {}
        self._written: list[Path] = []

    @property
    def width(self) -> int:
        """The tensors' width, or 0 until any has been found."""
        return next((shard.width for shard, _ in self._places.values()), 0)

    def is_empty(self) -> bool:
        return not any(self.folder.glob(shards.PATTERN))

    def holds(self, items: Iterable[Item]) -> list[bool]:
        """For each item, whether a sound shard has its tensor."""
        keys = list(map(self._key, items))
        self._look_for(keys)
        return [key in self._places for key in keys]

    def read(self, items: Sequence[Item], width: int = 0) -> StoredStates:
        """The items' tensors, [layers, items, width]. Without items, pass the `width`."""
        keys = list(map(self._key, items))
        self._look_for(keys)
        width = width or self.width
        if not all(key in self._places for key in keys):
            raise self.cleared_error()
        return StoredStates([self._places[key] for key in keys], self._layers, width, self._dtype)

    def cleared_error(self) -> InputError:
        return InputError(
            f"The states of some prompts are not in {self.folder}. If it was cleared during the "
            "run, run the same command again."
        )

    @contextmanager
    def writing(
        self, buffer_bytes: float = SHARD_BYTES
    ) -> Iterator[Callable[[Sequence[Item], Iterable[Tensor]], None]]:
        """Gives a function `add(items, tensors)`, with tensors of [items, layers, width].

        Tensors are buffered, and written on leaving at the latest, so an interrupt loses none.
        """
        write_whole(self.folder / inventory.SPEC, self._facts)
        waiting: dict[bytes, Tensor] = {}
        last_write = time.monotonic()

        def flush() -> None:
            nonlocal last_write
            self._write(waiting)
            waiting.clear()
            last_write = time.monotonic()

        def add(items: Sequence[Item], tensors: Iterable[Tensor]) -> None:
            for item, tensor in zip(items, tensors, strict=True):
                waiting[self._key(item)] = tensor
                if len(waiting) * tensor.nbytes >= min(buffer_bytes, SHARD_BYTES):
                    flush()
            if time.monotonic() - last_write >= SHARD_SECONDS:
                flush()

        try:
            yield add
        finally:
            flush()

    def take_back(self) -> None:
        """Removes the shards that were written through this object."""
        while self._written:
            self._written.pop().unlink(missing_ok=True)
        self._places.clear()
        self._seen.clear()

    def _write(self, states: dict[bytes, Tensor]) -> None:
        """Writes a shard, less what another run has stored meanwhile."""
        if not states:
            return
        self._look_for(states)  # The slow search comes before the lock, so that no run waits.
        with ExitStack() as held:
            # The lock only keeps states from being stored twice, so a run goes on without it.
            with suppress(OSError, NotImplementedError):
                held.enter_context(FileLock(self.folder / ".lock", timeout=LOCK_SECONDS))
            self._look_for(states)
            new = [key for key in states if key not in self._places]
            if not new:
                return
            keys = torch.frombuffer(bytearray(b"".join(new)), dtype=torch.uint8)
            rows = [states[key] for key in new]
            stacked = large_empty((len(rows), *rows[0].shape), dtype=rows[0].dtype)
            content = safetensors.torch.save(
                {"keys": keys.view(len(new), -1), "states": torch.stack(rows, out=stacked)}
            )
            path = self.folder / shards.shard_name(content)
            write_whole(path, content)
            self._written.append(path)
            self._index_shard(path, verified=True)

    def _look_for(self, keys: Iterable[bytes]) -> None:
        """Searches the shards for the keys whose place is not yet known."""
        lacking = {key for key in keys if key not in self._places}
        if not lacking <= self._wanted:
            self._wanted |= lacking
            self._seen.clear()
        if lacking:
            for path in sorted(set(self.folder.glob(shards.PATTERN)) - self._seen):
                self._index_shard(path)

    def _index_shard(self, path: Path, verified: bool = False) -> None:
        """Notes where a shard has wanted keys, after verifying it. A damaged shard is removed."""
        try:
            shard = shards.open_shard(path)
            new_places = {
                key: (shard, row)
                for row, key in enumerate(shard.keys())
                if key in self._wanted and key not in self._places
            }
            if new_places and not verified:
                shard.verify()
        except FileNotFoundError:
            return
        except PermissionError:
            log.warning("%s may not be read, and is passed over.", path)
        except OSError as error:  # Such an error may be temporary, and does not show damage.
            raise unreadable(path, error) from error
        except shards.DamagedError:
            log.warning("%s was damaged, and is removed from the cache.", path)
            with suppress(OSError):
                path.unlink()
                return  # Not marked as seen: another run may write it again under this name.
        else:
            self._places.update(new_places)
        self._seen.add(path)

    def _key(self, item: Item) -> bytes:
        return self._digest(item)[: shards.KEY_BYTES]
