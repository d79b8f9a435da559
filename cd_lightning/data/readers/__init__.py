"""Reads a file, a folder or a dataset on the Hub as a table.

A file's format is told by its content first, and by its suffix second.
"""

import os
import re
from dataclasses import replace
from pathlib import Path

import chardet

from cd_lightning.config.errors import InputError, Notice
from cd_lightning.config.wording import listed
from cd_lightning.data.readers import arrow, delimited, lines, records, sheets, words
from cd_lightning.data.table import ReaderHints, Table, check_no_subset

_JSON = (".json", ".jsonl", ".ndjson")
_DELIMITED = {".csv": ",", ".tsv": "\t", ".tab": "\t"}
SUFFIXES = (*_JSON, *_DELIMITED, ".parquet", ".xlsx", ".txt", ".conllu", ".conll")
_UNPACK = "is compressed. Unpack it, and pass the file inside"
# The first bytes of formats that are not read, and what the user is told about each.
_UNSUPPORTED = {
    b"\x1f\x8b": _UNPACK,
    b"BZh91AY": _UNPACK,
    b"\xfd7zXZ": _UNPACK,
    b"\x28\xb5\x2f\xfd": _UNPACK,
    b"\xd0\xcf\x11\xe0": "is an old or encrypted Office file. Save it as xlsx without a password",
    b"%PDF-": "is a PDF. Save its rows as CSV",
    b"version https://git-lfs": "is only a pointer to the data. Fetch that with `git lfs pull`",
}


def read_table(source: str, hints: ReaderHints) -> Table:
    """The table at a path, or else of a dataset on the Hugging Face Hub."""
    path = Path(source).expanduser()
    if not os.path.isfile(path):
        return arrow.read_dataset(source, hints.subset)
    try:
        return _read_file(path, source, hints)
    except OSError as error:
        raise InputError(f"Cannot read {source}: {error.strerror or error}.") from error


def _read_file(path: Path, name: str, hints: ReaderHints) -> Table:
    with path.open("rb") as file:
        start = file.read(32)
    for magic, fault in _UNSUPPORTED.items():
        if start.startswith(magic):
            raise InputError(f"{name} {fault}.")
    if start.startswith(b"PK\x03\x04"):  # A zip archive, as xlsx is.
        return sheets.read(path, name, hints)
    if start.startswith(b"PAR1"):
        check_no_subset(name, hints.subset)
        return arrow.read_parquet(path, name)
    text, notices = _decode(path.read_bytes(), name, hints.encoding)
    if not text.strip():
        raise InputError(f"{name} is empty. It needs a row for each text.")
    table = _read_text(text, name, path.suffix.lower(), hints)
    return replace(table, notices=[*notices, *table.notices])


def _decode(content: bytes, name: str, encoding: str | None) -> tuple[str, list[Notice]]:
    """The file's text, and a notice if its encoding was guessed and is not Unicode.

    Every line ending becomes \\n, inside cells too.
    """
    chosen = encoding
    if not chosen:
        # By default chardet reads only the start of a file. Plain ASCII can pass for UTF-7.
        found = chardet.detect(
            content, max_bytes=len(content) or 1, prefer_superset=True, exclude_encodings=["utf-7"]
        )
        chosen = found["encoding"] or "utf-8"  # It names none for many control characters.
    try:
        text = content.decode(chosen)
    except LookupError as error:
        raise InputError(
            f'--data.encoding "{chosen}" is unknown. Pass one such as utf-8, cp1252 or gbk.'
        ) from error
    except UnicodeDecodeError as error:
        line = content[: error.start].decode(chosen, "replace").count("\n") + 1
        raise InputError(
            f"Line {line} of {name} is not valid {chosen}. Name its encoding with "
            "--data.encoding, or save it as UTF-8."
        ) from error
    if "\x00" in text:
        line = text.count("\n", 0, text.index("\x00")) + 1
        raise InputError(
            f"{name} is not text, xlsx or Parquet: line {line} has a NUL character. If it is "
            "text, remove that, or name its encoding with --data.encoding."
        )
    notices = []
    if not (encoding or text.isascii() or chosen.lower().startswith("utf")):
        special = sorted(each for each in set(text) if not each.isascii())
        message = (
            f"{name} was read as {chosen}, and not as UTF-8, which gives these characters: "
            f"{listed(special)}. If they are wrong, pass --data.encoding."
        )
        notices.append(Notice("encoding", message))
    return re.sub("\r{0,2}\n|\r", "\n", text.removeprefix("\ufeff")), notices


def _read_text(text: str, name: str, suffix: str, hints: ReaderHints) -> Table:
    if suffix in _JSON or re.match(r'\s*(\[\s*)?\{\s*"', text):
        return records.read(text, name, hints.subset)
    check_no_subset(name, hints.subset)
    if suffix == ".conllu" or words.is_treebank(text):
        return words.read_treebank(text, name)
    if re.match(r"\s*<(!doctype|html|\?xml)", text, re.IGNORECASE):
        raise InputError(f"{name} is a web page or XML. Download the raw file, or save it as CSV.")
    tagged_words = words.read_tagged(text, name)
    if tagged_words is not None:
        return tagged_words
    layout = delimited.find_layout(text, hints.names, _DELIMITED.get(suffix, "\t"))
    if suffix in _DELIMITED or layout.is_certain:
        return delimited.read(text, name, layout)
    return lines.read(text, name, hints)
