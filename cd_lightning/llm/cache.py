"""Hidden states on disk, per prompt, in checksummed shards. docs/cache.md has the format."""

import hashlib
import json
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import xxhash
from torch import Tensor

from cd_lightning.base.errors import InputError
from cd_lightning.base.files import write_whole
from cd_lightning.llm.loading import Quantization
from cd_lightning.llm.passes import Pooling
from cd_lightning.llm.prompts import TokenIds

FORMAT = 1
SHARD_SECONDS = 5.0
SHARD_BYTES = 2**28

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StateSpec:
    """With a prompt's token ids, all that changes its states. It holds the first `layers`."""

    weights: str
    dtype: str
    quantization: Quantization | None
    site: str
    pooling: Pooling
    layers: int


class StateCache:
    """The states of one `StateSpec`. Shards never change, so runs can share them without locks."""

    def __init__(self, root: Path, spec: StateSpec) -> None:
        self._description = json.dumps({"format": FORMAT, **asdict(spec)}, sort_keys=True).encode()
        name = hashlib.sha256(self._description).hexdigest()[:32]
        self.folder = root / "states" / f"v{FORMAT}" / name

    def missing(self, prompts: Sequence[TokenIds]) -> list[TokenIds]:
        """The distinct prompts that no sound shard holds."""
        wanted = {_key(prompt): prompt for prompt in prompts}
        for keys, _ in self._shards_with(set(wanted)):
            for key in keys:
                wanted.pop(key, None)
        return list(wanted.values())

    def read(self, prompts: Sequence[TokenIds]) -> Tensor:
        """[layers, prompts, width], in the dtype that the LLM ran in."""
        rows_of: dict[bytes, list[int]] = {}
        for row, prompt in enumerate(prompts):
            rows_of.setdefault(_key(prompt), []).append(row)
        result = None
        for keys, content in self._shards_with(set(rows_of)):
            states = safetensors.torch.load(content)["states"]
            if result is None:
                result = states.new_empty(states.shape[1], len(prompts), states.shape[2])
            for place, key in enumerate(keys):
                for row in rows_of.pop(key, ()):
                    result[:, row] = states[place]
        if rows_of or result is None:
            raise InputError(
                f"The states of {len(rows_of)} prompts are not in {self.folder}. If it was cleared "
                "during the run, run the same command again."
            )
        return result

    @contextmanager
    def writing(self) -> Iterator[Callable[[Sequence[TokenIds], Tensor], None]]:
        """Gives `add(prompts, states: [prompts, layers, width])`. An interrupt loses nothing."""
        write_whole(self.folder / "spec.json", self._description)
        waiting: list[tuple[Sequence[TokenIds], Tensor]] = []
        last_write = time.monotonic()

        def flush() -> None:
            nonlocal last_write
            batches, waiting[:] = waiting[:], []
            if prompts := [prompt for batch, _ in batches for prompt in batch]:
                self._write(prompts, torch.cat([states for _, states in batches]))
            last_write = time.monotonic()

        def add(prompts: Sequence[TokenIds], states: Tensor) -> None:
            waiting.append((prompts, states))
            full = sum(states.nbytes for _, states in waiting) >= SHARD_BYTES
            if full or time.monotonic() - last_write >= SHARD_SECONDS:
                flush()

        try:
            yield add
        finally:
            flush()

    def _write(self, prompts: Sequence[TokenIds], states: Tensor) -> None:
        keys = torch.tensor([list(_key(prompt)) for prompt in prompts], dtype=torch.uint8)
        content = safetensors.torch.save({"keys": keys, "states": states})
        write_whole(self.folder / f"{xxhash.xxh3_128_hexdigest(content)}.safetensors", content)

    def _shards_with(self, wanted: set[bytes]) -> Iterator[tuple[list[bytes], bytes]]:
        """The keys and bytes of sound shards that add to `wanted`. Damaged ones are removed."""
        for path in sorted(self.folder.glob("*.safetensors")):
            if not wanted:
                return
            try:
                with safetensors.safe_open(path, "numpy") as shard:
                    keys = [row.tobytes() for row in shard.get_tensor("keys")]
                if wanted.isdisjoint(keys):
                    continue
                content = path.read_bytes()
                sound = xxhash.xxh3_128_hexdigest(content) == path.stem
            except FileNotFoundError:
                continue
            except (safetensors.SafetensorError, TypeError, ValueError):
                sound = False
            if sound:
                wanted = wanted.difference(keys)
                yield keys, content
            else:
                log.warning("%s was damaged, and is removed from the cache.", path)
                path.unlink(missing_ok=True)


def _key(prompt: TokenIds) -> bytes:
    return hashlib.sha256(np.array(prompt, dtype="<u4").tobytes()).digest()[:16]
