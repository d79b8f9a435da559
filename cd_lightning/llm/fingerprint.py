"""Names an LLM by its content, and remembers file hashes so that a warm run reads no weights."""

import hashlib
import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from cd_lightning.base.files import file_sha256, write_whole
from cd_lightning.llm.source import Source

# Entries of config.json that describe the saving or text generation. Any other may change a state.
_NO_EFFECT = {"_name_or_path", "transformers_version", "dtype", "torch_dtype", "use_cache"}


def weights_fingerprint(source: Source, memo_dir: Path) -> str:
    """SHA-256 over the weight files and the configuration, wherever they lie."""
    config = json.loads((source.folder / "config.json").read_bytes())
    with ThreadPoolExecutor() as pool:
        hashes = list(pool.map(lambda path: _hash(path, memo_dir), source.weight_files()))
    relevant = {key: value for key, value in config.items() if key not in _NO_EFFECT}
    return hashlib.sha256(json.dumps([relevant, hashes], sort_keys=True).encode()).hexdigest()


def _hash(path: Path, memo_dir: Path) -> str:
    status = path.stat()
    # The change time gives away new weights even where a copy kept the size and modification time.
    identity = (path.resolve(), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    memo = memo_dir / hashlib.sha256(" ".join(map(ascii, map(str, identity))).encode()).hexdigest()
    if memo.is_file() and re.fullmatch(b"[0-9a-f]{64}", known := memo.read_bytes()):
        return known.decode()
    digest = file_sha256(path)
    write_whole(memo, digest.encode())
    return digest
