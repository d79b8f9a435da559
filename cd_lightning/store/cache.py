"""Hidden states on disk, per prompt, in checksummed shards. docs/cache.md has the format."""

import hashlib
import json
import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch
from filelock import FileLock
from torch import Tensor

from cd_lightning.base.devices import large_empty
from cd_lightning.base.files import unreadable, write_whole
from cd_lightning.config.errors import InputError
from cd_lightning.config.fields import Tag, non_default
from cd_lightning.config.settings import RecordedSettings
from cd_lightning.store import inventory, shards
from cd_lightning.store.keys import Key, key_digest
from cd_lightning.store.stored_states import Place, StoredStates

FORMAT = 1
_IN_EVERY_KEY = ("dtype", "quantization", "site", "pooling")  # So format 1 has it. Add none.
SHARD_SECONDS = 5.0
SHARD_BYTES = 2**26
LOCK_SECONDS = 2.0

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StateSpec:
    """With a prompt's token ids, all that changes its states. It holds the first `layers`."""

    weights: str
    layers: int
    settings: RecordedSettings

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.settings.dtype)
        return dtype

    def key(self) -> bytes:
        """The cache's key. A setting at its default stays out, so a new one keeps old caches."""
        always = {name: getattr(self.settings, name) for name in _IN_EVERY_KEY}
        key = {"format": FORMAT, "weights": self.weights, "layers": self.layers, **always}
        key |= non_default(self.settings, Tag.STATES, but=Tag.UNKEYED)
        return json.dumps(key, sort_keys=True).encode()

    def bytes_per_prompt(self, width: int) -> int:
        return self.layers * width * self.dtype.itemsize + shards.KEY_BYTES


class StateCache:
    """One run's view of one `StateSpec`'s states. It verifies each shard that it needs, once.

    Shards never change, so any number of runs can read and add at the same time.
    """

    def __init__(self, root: Path, spec: StateSpec) -> None:
        self.root, self.spec = root, spec
        name = hashlib.sha256(spec.key()).hexdigest()[:32]
        self.folder = root / inventory.STATES / f"v{FORMAT}" / name
        self._wanted: set[bytes] = set()
        self._seen: set[Path] = set()
        self._places: dict[bytes, Place] = {}

    @property
    def width(self) -> int | None:
        """The states' width, once any has been found."""
        return next((shard.width for shard, _ in self._places.values()), None)

    def is_empty(self) -> bool:
        return not any(self.folder.glob(shards.PATTERN))

    def holds(self, prompts: Iterable[Key]) -> list[bool]:
        """For each prompt, whether a sound shard has its states."""
        keys = [_key(prompt) for prompt in prompts]
        self._look_for(keys)
        return [key in self._places for key in keys]

    def states(self, prompts: Sequence[Key], width: int | None = None) -> StoredStates:
        """[layers, prompts, width], in the LLM's dtype. An empty cache must be told the width."""
        keys = [_key(prompt) for prompt in prompts]
        self._look_for(keys)
        width = width or self.width
        if width is None or not all(key in self._places for key in keys):
            raise InputError(
                f"The states of some prompts are not in {self.folder}. If it was cleared during "
                "the run, run the same command again."
            )
        places = [self._places[key] for key in keys]
        return StoredStates(places, self.spec.layers, width, self.spec.dtype)

    @contextmanager
    def writing(
        self, buffer_bytes: float = SHARD_BYTES
    ) -> Iterator[Callable[[Sequence[Key], Iterable[Tensor]], None]]:
        """Gives `add(prompts, states: [prompts, layers, width])`. An interrupt loses nothing."""
        write_whole(self.folder / inventory.SPEC, self.spec.key())
        waiting: dict[bytes, Tensor] = {}
        last_write = time.monotonic()

        def flush() -> None:
            nonlocal last_write
            self._write(waiting)
            waiting.clear()
            last_write = time.monotonic()

        def add(prompts: Sequence[Key], states: Iterable[Tensor]) -> None:
            for prompt, state in zip(prompts, states, strict=True):
                waiting[_key(prompt)] = state
                if len(waiting) * state.nbytes >= min(buffer_bytes, SHARD_BYTES):
                    flush()
            if time.monotonic() - last_write >= SHARD_SECONDS:
                flush()

        try:
            yield add
        finally:
            flush()

    def _write(self, states: dict[bytes, Tensor]) -> None:
        """Writes a shard, less what another run has stored meanwhile."""
        if not states:
            return
        self._look_for(states)  # The slow part, which must not keep others waiting.
        with ExitStack() as held:
            # The lock only keeps states from being stored twice, so a run goes on without it.
            with suppress(OSError, NotImplementedError):
                held.enter_context(FileLock(self.folder / ".lock", timeout=LOCK_SECONDS))
            self._look_for(states)
            if new := [key for key in states if key not in self._places]:
                keys = torch.frombuffer(bytearray(b"".join(new)), dtype=torch.uint8)
                rows = [states[key] for key in new]
                stacked = large_empty((len(rows), *rows[0].shape), dtype=rows[0].dtype)
                content = safetensors.torch.save(
                    {"keys": keys.view(len(new), -1), "states": torch.stack(rows, out=stacked)}
                )
                path = self.folder / shards.shard_name(content)
                write_whole(path, content)
                self._adopt(path, verified=True)

    def _look_for(self, keys: Iterable[bytes]) -> None:
        lacking = {key for key in keys if key not in self._places}
        if not lacking <= self._wanted:
            self._wanted |= lacking
            self._seen.clear()
        if lacking:
            for path in sorted(set(self.folder.glob(shards.PATTERN)) - self._seen):
                self._adopt(path)

    def _adopt(self, path: Path, verified: bool = False) -> None:
        try:
            shard = shards.open_shard(path)
            rows = {key: row for row, key in enumerate(shard.keys()) if key in self._wanted}
            news = {key: (shard, row) for key, row in rows.items() if key not in self._places}
            if news and not verified:
                shard.verify()
        except FileNotFoundError:
            return
        except PermissionError:
            log.warning("%s may not be read, and is passed over.", path)
        except OSError as error:  # It says nothing of the file, and may pass.
            raise unreadable(path, error) from error
        except shards.DamagedError:
            log.warning("%s was damaged, and is removed from the cache.", path)
            with suppress(OSError):
                path.unlink()
                return  # Not as seen: another run may write it again, under the same name.
        else:
            self._places.update(news)
        self._seen.add(path)


def _key(prompt: Key) -> bytes:
    return key_digest(prompt)[: shards.KEY_BYTES]
