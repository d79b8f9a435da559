"""Names for models, datasets and variants, such that things which differ never share one.

A report is made to be sent on, so no name keeps the author's folders.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path, PurePath
from typing import Any

from cd_lightning.report.study import Named, grouped

SIZE = re.compile(
    r"[-_](?:(\d+(?:\.\d+)?)([mb])|tiny|small|base|medium|large|x+l)(?![a-z\d])", re.I
)
_SEPARATOR = re.compile(r"[\\/]+")


def with_distinct_names(found: list[Named]) -> list[Named]:
    """Tells apart the models, and the datasets, that have one name and yet differ."""
    names = zip(found, _model_names(found), _dataset_names(found), strict=True)
    return [replace(each, model=model, dataset=dataset) for each, model, dataset in names]


def _model_names(found: list[Named]) -> list[str]:
    """Probed models differ if their weights do."""
    llms = tails(each.result.settings.llm for each in found if each.result)

    def facts(result: Any) -> dict[str, object]:
        if result is None or result.settings.random_weights:
            return {}
        return {
            "": llms[result.settings.llm],
            "revision": str(result.settings.revision)[:8],
            "weights": result.provenance.fingerprints.weights[-8:],
        }

    given = [each.model for each in found]
    return disambiguated(given, [facts(each.result) for each in found], only_first=True)


def _dataset_names(found: list[Named]) -> list[str]:
    """Datasets differ if their files, columns or labels do."""
    kinds = [{"": each.own_labels.name if each.own_labels else ""} for each in found]
    given = disambiguated([each.dataset for each in found], kinds)
    files = tails(each.source.dataset for each in found if each.knows_source)

    def facts(named: Named) -> dict[str, object]:
        if not named.knows_source:
            return {}
        columns = asdict(named.source)
        file = files[columns.pop("dataset")]
        columns["classes"] = "/".join(named.source.classes) or None
        return {"": file, **columns, **(named.own_labels.settings if named.own_labels else {})}

    return disambiguated(given, list(map(facts, found)))


def model_name(llm: str) -> str:
    return PurePath(llm).name or llm


def family_of(name: str) -> str:
    """A model's name without its size: Llama-2 for Llama-2-7b-chat-hf, gpt2 for gpt2-large."""
    return SIZE.split(name)[0] or name


def marks(settings: Mapping[str, object]) -> list[str]:
    """Words for the noise and the quantization among some settings. Empty without either."""
    found = [settings.get("noise") and "noise", settings.get("quantization")]
    return [str(each) for each in found if each]


def disambiguated(
    given: Sequence[str], facts: Sequence[Mapping[str, object]], only_first: bool = False
) -> list[str]:
    """Tells equal names apart, by appending the facts in which their bearers differ.

    `facts` has a mapping for each name. With `only_first`, the last fact is the identity, such
    as a hash of the weights, and only the first fact that groups the bearers alike is appended.
    """
    distinct = list(given)
    for name, places in grouped(range(len(given)), given.__getitem__).items():
        described = [at for at in places if facts[at]]
        keys = _differing_keys([facts[at] for at in described], only_first)
        for at in described:
            if added := ", ".join(_fact(key, facts[at].get(key)) for key in keys):
                distinct[at] = f"{name} ({added})"
    return distinct


def _fact(key: str, value: object) -> str:
    words = key.replace("_", " ")
    return f"no {words}" if value is None else f"{words} {value}".strip()


def with_folders(given: Sequence[str], folders: Sequence[Path]) -> list[str]:
    """Tells apart the repeats of one run, by as much of their folders' paths as that takes."""
    counts = Counter(given)
    pairs = list(zip(given, (str(folder.absolute()) for folder in folders), strict=True))
    ends = tails(folder for name, folder in pairs if counts[name] > 1)
    return [f"{name} [{ends[folder]}]" if counts[name] > 1 else name for name, folder in pairs]


def _differing_keys(facts: Sequence[Mapping[str, object]], only_first: bool) -> list[str]:
    if not facts:
        return []
    n_values = {key: len({repr(each.get(key)) for each in facts}) for key in facts[0]}
    keys = [key for key, count in n_values.items() if count > 1]
    if not only_first:
        return keys
    identity = list(n_values)[-1]
    for key in keys:
        n_pairs = len({(each[key], each[identity]) for each in facts})
        if n_values[key] == n_pairs == n_values[identity]:
            return [key]
    return []


def tails(paths: Iterable[str]) -> dict[str, str]:
    """For each path, its shortest end that no other has: b/x.csv beside c/x.csv."""
    parts = {path: _SEPARATOR.split(path.strip("\\/")) for path in paths}
    found: dict[str, str] = {}
    length = 0
    while len(found) < len(parts):
        length += 1
        ends = {path: "/".join(own[-length:]) for path, own in parts.items()}
        counts = Counter(ends.values())
        for path, end in ends.items():
            if counts[end] == 1 or length >= len(parts[path]):
                found.setdefault(path, end)
    return found
