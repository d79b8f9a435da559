"""`cd-lightning cache`: lists the stored states, and removes those that are asked for."""

from argparse import ArgumentParser
from datetime import datetime
from pathlib import Path

from cd_lightning.cli.arguments import about
from cd_lightning.config.errors import InputError
from cd_lightning.config.settings import DataSettings
from cd_lightning.config.wording import aligned, size_in_words
from cd_lightning.store import inventory
from cd_lightning.store.inventory import Entry

ID_LENGTH = 8


def run(args: list[str]) -> None:
    parser = _parser()
    asked = parser.parse_intermixed_args(args)
    if asked.action == "list" and (asked.names or asked.all):
        parser.error("names and --all belong to `cache remove`")
    if asked.action == "remove" and bool(asked.names) == asked.all:
        parser.error("`cache remove` takes either the ids or LLMs that `cache` lists, or --all")
    root = DataSettings(cache_dir=asked.cache_dir).cache_dir
    stored = inventory.entries(root)
    if asked.action == "list":
        print(_listing(root, stored))
        return
    # All names are looked up first, so that a wrong one removes nothing.
    named = {entry.folder: entry for name in asked.names for entry in _find(name, stored)}
    to_remove = stored if asked.all else list(named.values())
    freed = sum(entry.size for entry in to_remove)
    for entry in to_remove:
        inventory.remove(entry)
        print(f"Removed {entry.folder.name[:ID_LENGTH]} ({entry.llm})")
    if asked.all:
        freed += inventory.remove_scratch(root)
    print(f"Freed {size_in_words(freed)} in {root}")


def _parser() -> ArgumentParser:
    parser = ArgumentParser(**about("cache"), allow_abbrev=False)
    parser.add_argument("action", nargs="?", default="list", choices=["list", "remove"])
    parser.add_argument(
        "names", nargs="*", metavar="ID_OR_LLM", help="an id, or an LLM for all of its entries"
    )
    parser.add_argument("--all", action="store_true", help="remove all states")
    parser.add_argument(
        "--data.cache_dir",
        dest="cache_dir",
        metavar="FOLDER",
        help="by default CD_LIGHTNING_CACHE, or else your cache folder",
    )
    return parser


def _find(name: str, stored: list[Entry]) -> list[Entry]:
    found = [
        entry
        for entry in stored
        if name in (entry.llm, entry.folder.name, entry.folder.name[:ID_LENGTH])
    ]
    if not found:
        raise InputError(
            f'The cache has no id or LLM "{name}", so nothing was removed. '
            "`cd-lightning cache` lists them."
        )
    return found


def _listing(root: Path, stored: list[Entry]) -> str:
    total = size_in_words(sum(entry.size for entry in stored))
    lines = [f"{total} of states in {root}" if stored else f"No states are stored in {root}"]
    if stored:
        rows = [("id", "size", "prompts", "last used", "settings", "llm"), *map(_row, stored)]
        lines = [*aligned(rows, "<>><<<"), "", *lines]
    if scratch := inventory.scratch_size(root):
        lines.append(f"{size_in_words(scratch)} of temporary files, from running or killed runs")
    if stored or scratch:
        lines.append("To remove some: cd-lightning cache remove ID_OR_LLM ... | --all")
    return "\n".join(lines)


def _row(entry: Entry) -> tuple[str, ...]:
    settings = map(entry.spec.get, ["content", "site", "pooling", "dtype", "quantization"])
    return (
        entry.folder.name[:ID_LENGTH],
        size_in_words(entry.size),
        f"{entry.prompts:,}",
        f"{datetime.fromtimestamp(entry.last_used):%Y-%m-%d %H:%M}",
        " ".join(str(each) for each in settings if each) or "?",
        entry.llm,
    )
