"""A sweep's file: models × datasets × variants, as a list of cells."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from cd_lightning.config import checks
from cd_lightning.config.checks import members
from cd_lightning.config.errors import InputError, described
from cd_lightning.config.fields import Tag, names
from cd_lightning.config.settings import DataSettings
from cd_lightning.config.wording import listed
from cd_lightning.runs.cell_names import CellNames

Flags = dict[str, Any]
"""Flags of `fit`, by their dotted names."""

_KEYS = ("flags", "models", "anchors", "datasets", "variants")
_GROUPS = ("data", "model", "trainer")


@dataclass(frozen=True)
class Cell:
    """One run, or one anchor. Its `name` is three folders, and `typed` has those as given."""

    name: str
    flags: Flags
    typed: CellNames
    is_anchor: bool


@dataclass(frozen=True)
class _Entry:
    folder: str
    typed: str | None
    flags: Flags


def read_cells(path: Path) -> list[Cell]:
    """The cells of a sweep's file, in an order that loads each LLM once. Anchors come last."""
    try:
        content = yaml.load(path.read_bytes(), _StrictLoader)
    except (OSError, yaml.YAMLError, RecursionError) as error:
        raise InputError(f"Cannot read the sweep {path}: {described(error)}.") from error
    try:
        top = _mapping(content, "The file", (*_KEYS, "grids"))
        grids = [_mapping(each, "A grid", _KEYS) for each in _list(top.get("grids", [{}]), "grids")]
        cells: dict[str, Cell] = {}
        for cell in (cell for grid in grids for cell in _cells(top, grid)):
            # Some file systems ignore case, so the folders' names must differ in more than that.
            if cells.setdefault(cell.name.casefold(), cell) != cell:
                raise InputError(f"Two cells would both be {cell.name}. Give one another name.")
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    loading = names(DataSettings, Tag.LOADING)
    loads: dict[str, list[Cell]] = {}
    for cell in sorted(cells.values(), key=lambda cell: cell.is_anchor):
        loaded = [cell.is_anchor, *(cell.flags.get(f"data.{name}") for name in loading)]
        loads.setdefault(repr(loaded), []).append(cell)
    return [cell for together in loads.values() for cell in together]


def sliced(cells: list[Cell], part: str) -> list[Cell]:
    """Part I/N of the cells, with I from 0. Neighbours stay together, since they share an LLM."""
    match = re.fullmatch(r"([0-9]+)/([0-9]+)", part)
    index, count = map(int, match.groups()) if match else (0, 0)
    if index >= count:
        raise InputError(f"--slice is {part}. Pass I/N with I from 0 to N - 1, such as 0/4.")
    return cells[index * len(cells) // count : (index + 1) * len(cells) // count]


def companions(cell: Cell, settings: DataSettings, later: Sequence[Cell]) -> list[DataSettings]:
    """The settings of the `later` cells that read the same prompts at another site or span.

    One pass through the LLM serves them all. `settings` are those of `cell`.
    """
    own_place, prompts = _place_and_prompts(cell)
    defaults = {name: getattr(DataSettings, name) for name in own_place}
    found = []
    for place, other_prompts in map(_place_and_prompts, later):
        if place != own_place and other_prompts == prompts:
            with suppress(InputError):
                found.append(replace(settings, **defaults | place))
    return found


def _place_and_prompts(cell: Cell) -> tuple[Flags, Flags]:
    """A cell's settings that say where a prompt is read, and its flags that decide the prompts."""
    others = {name: value for name, value in cell.flags.items() if not name.startswith("model.")}
    place = {}
    for name in names(DataSettings, Tag.READ):
        if f"data.{name}" in others:
            place[name] = others.pop(f"data.{name}")
    return place, others | {"is_anchor": cell.is_anchor}


def _cells(top: Mapping[str, Any], grid: Mapping[str, Any]) -> Iterator[Cell]:
    """Yields a grid's cells. Missing keys come from the file's top level, as do common flags."""
    whole = {**top, **grid}
    common = _flags(top.get("flags")) | _flags(grid.get("flags"))
    datasets = _entries(whole, "datasets", "data.dataset")
    if "models" in whole or "anchors" not in whole:
        named = _mapping(whole.get("variants") or {"default": None}, "variants")
        variants = [_Entry(_folder(name), str(name), _flags(each)) for name, each in named.items()]
        for parts in product(_entries(whole, "models", "data.llm"), datasets, variants):
            yield _cell(common, *parts, is_anchor=False)
    if "anchors" in whole:
        for llm, dataset in product(_entries(whole, "anchors", "data.llm"), datasets):
            yield _cell(common, llm, dataset, _Entry("anchor", None, {}), is_anchor=True)


def _cell(common: Flags, model: _Entry, dataset: _Entry, variant: _Entry, is_anchor: bool) -> Cell:
    flags = common | model.flags | dataset.flags | variant.flags
    typed = CellNames(model.typed, dataset.typed, variant.typed)
    return Cell(f"{model.folder}/{dataset.folder}/{variant.folder}", flags, typed, is_anchor)


def _entries(grid: Mapping[str, Any], key: str, flag: str) -> list[_Entry]:
    """Parses a list of models or datasets. Each is a name, or flags with an optional `name`."""
    entries = []
    for given in _list(grid.get(key), key):
        flags: Flags = {flag: given} if isinstance(given, str | list) else _flags(given)
        if key == "datasets" and isinstance(flags.get(flag), list):
            flags[flag] = checks.datasets(f"--{flag}", flags[flag])
            flags.setdefault(
                "name", "+".join(PurePosixPath(each).name for each in members(flags[flag]))
            )
        if not isinstance(flags.get(flag), str):
            raise InputError(f"Each of {key} must be a name, or flags that include {flag}.")
        typed = str(flags.pop("name")) if "name" in flags else None
        entries.append(_Entry(_folder(typed or PurePosixPath(flags[flag]).name), typed, flags))
    return entries


def _flags(given: object) -> Flags:
    """`data: {noise: true}`, `data.noise: true` and `--data.noise: true` are the same."""
    flags: Flags = {}
    for key, value in _mapping(given or {}, "A set of flags").items():
        if key in _GROUPS:
            flags |= {f"{key}.{name}": each for name, each in _mapping(value, key).items()}
        else:
            flags[str(key).removeprefix("--")] = value
    return flags


def _folder(name: object) -> str:
    return re.sub(r"[^\w.+=-]|^\.|^$", "_", str(name))


def _mapping(given: object, what: str, keys: tuple[str, ...] | None = None) -> Mapping[str, Any]:
    if not isinstance(given, Mapping):
        raise InputError(f"{what} must be a mapping of names to values.")
    if keys and (odd := [str(key) for key in given if key not in keys]):
        raise InputError(f"{what} has {listed(odd)}, where a sweep takes: {', '.join(keys)}.")
    return given


def _list(given: object, key: str) -> list[Any]:
    if not isinstance(given, list) or not given:
        raise InputError(f"{key} must be a list with at least one entry.")
    return given


class _StrictLoader(yaml.SafeLoader):
    """Refuses a repeated key, of which PyYAML would keep only the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
        if twice := [key for key in keys if keys.count(key) > 1 and key != "<<"]:
            raise yaml.YAMLError(
                f"{twice[0]} stands twice, from line {node.start_mark.line + 1} on"
            )
        return super().construct_mapping(node, deep)
