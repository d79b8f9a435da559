"""A shard of the cache: a safetensors file that is named by its checksum."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

import xxhash

KEY_BYTES = 16
PATTERN = "*.safetensors"
_HEADER_LIMIT = 4096


class DamagedError(Exception):
    """The file is not the shard that its name says."""


@dataclass(frozen=True)
class Shard:
    """A shard's header: where its tensors lie, so that any rows or layers can be read alone."""

    path: Path
    rows: int
    width: int
    keys_at: int
    states_at: int

    def keys(self) -> list[bytes]:
        with self.path.open("rb") as file:
            file.seek(self.keys_at)
            keys = file.read(self.rows * KEY_BYTES)
        return [keys[start : start + KEY_BYTES] for start in range(0, len(keys), KEY_BYTES)]

    def verify(self) -> None:
        with self.path.open("rb") as file:
            digest = hashlib.file_digest(file, xxhash.xxh3_128)
        if digest.hexdigest() != self.path.stem:
            raise DamagedError


def shard_name(content: bytes) -> str:
    return f"{xxhash.xxh3_128_hexdigest(content)}.safetensors"


def open_shard(path: Path) -> Shard:
    """Reads only the header, which is not to be trusted until `verify` has passed."""
    with path.open("rb") as file:
        start = file.read(_HEADER_LIMIT)
    size = path.stat().st_size
    data_at = 8 + int.from_bytes(start[:8], "little")  # The first 8 bytes give the header's length.
    try:
        header = json.loads(start[8:data_at])
        rows, _, width = map(int, header["states"]["shape"])
        keys_at, keys_end = (data_at + at for at in header["keys"]["data_offsets"])
        states_at, states_end = (data_at + at for at in header["states"]["data_offsets"])
    except (ValueError, KeyError, TypeError) as error:
        raise DamagedError from error
    fills_file = max(keys_end, states_end) == size
    has_key_per_row = rows > 0 and keys_end - keys_at == rows * KEY_BYTES
    if not (fills_file and has_key_per_row and keys_at > 0):
        raise DamagedError
    return Shard(path, rows, width, keys_at, states_at)
