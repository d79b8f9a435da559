"""Names for models, datasets and variants, such that things which differ never share one."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path, PurePath

from cd_lightning.config.fields import Tag, names, non_default, tagged
from cd_lightning.config.settings import ProbeSettings, Settings
from cd_lightning.reporting.result import Result
from cd_lightning.reporting.study.paths import tails
from cd_lightning.reporting.study.records import grouped
from cd_lightning.runs.record import short

_SIZE = re.compile(
    r"[-_](?:(\d+(?:\.\d+)?)([mb])|tiny|small|base|medium|large|x+l)(?![a-z\d])", re.I
)


class _Titled(Result):
    """A result whose figures call its model and its dataset what a report calls them."""

    @property
    def title(self) -> str:
        source = f" (trained on {short(self.transfer.trained_on)})" if self.transfer else ""
        return f"{self.llm} on {self.dataset}{source}"


def titled(result: Result, model: str, dataset: str) -> Result:
    parts = {each.name: getattr(result, each.name) for each in fields(result)}
    parts["settings"] = replace(result.settings, llm=model, dataset=dataset)
    return _Titled(**parts)


def model_name(llm: str) -> str:
    return PurePath(llm).name or llm


def family_of(name: str) -> str:
    """A model's name without its size: Llama-2 for Llama-2-7b-chat-hf, gpt2 for gpt2-large."""
    return _SIZE.split(name)[0] or name


def size_in(name: str) -> int | None:
    size = _SIZE.search(name)
    if size is None or not size[1]:
        return None
    unit = {"m": 1e6, "b": 1e9}[size[2].lower()]
    return round(float(size[1]) * unit)


def marks(settings: Mapping[str, object]) -> str:
    """Words for the noise and the quantization of an anchor or a trace. Empty without either."""
    found = [settings.get("noise") and "noise", settings.get("quantization")]
    return ", ".join(str(each) for each in found if each)


def departures(result: Result) -> list[str]:
    """The ways in which a run departs from the paper's usual one, but for its template."""
    settings = result.settings
    found = [f"trained on {model_name(result.transfer.trained_on)}"] if result.transfer else []
    found += setting_departures(result, Tag.STATES | Tag.PROBES)
    if settings.special_tokens == "keep_eos":
        found.append("EOS kept")
    if result.n_truncated:
        found.append(f"cut to {settings.max_tokens} tokens")
    return found


def setting_departures(result: Result, tags: Tag) -> list[str]:
    """Words for those of a run's settings with any of `tags` that are not the usual ones."""
    words = _departure_words()
    usual = {each.name: each.metadata["usual"] for each in fields(result.settings)}
    usual |= non_default(result.task.with_defaults(ProbeSettings()), Tag.PROBES)
    return [
        words[name].format(name=name, value=value)
        for name, value in non_default(result.settings, tags).items()
        if name in words and value != usual[name]
    ]


def other_settings(result: Result) -> dict[str, object]:
    """The settings that stand neither in a name nor among the departures."""
    named = {*names(Settings, Tag.TITLE), *_departure_words()}
    return {key: value for key, value in vars(result.settings).items() if key not in named}


def _departure_words() -> dict[str, str]:
    settings = tagged(Settings, Tag.STATES | Tag.PROBES)
    return {each.name: words for each in settings if (words := each.metadata["departure"])}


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
            if added := ", ".join(_fact(key, facts[at][key]) for key in keys):
                distinct[at] = f"{name} ({added})"
    return distinct


def _fact(key: str, value: object) -> str:
    return f"no {key}" if value is None else f"{key} {value}".strip()


def with_folders(given: Sequence[str], folders: Sequence[Path]) -> list[str]:
    """Tells apart the repeats of one run, by as much of their folders' paths as that takes."""
    counts = Counter(given)
    pairs = list(zip(given, (str(folder.absolute()) for folder in folders), strict=True))
    ends = tails(folder for name, folder in pairs if counts[name] > 1)
    return [f"{name} [{ends[folder]}]" if counts[name] > 1 else name for name, folder in pairs]


def _differing_keys(facts: Sequence[Mapping[str, object]], only_first: bool) -> list[str]:
    if not facts:
        return []
    n_values = {key: len({repr(each[key]) for each in facts}) for key in facts[0]}
    keys = [key for key, count in n_values.items() if count > 1]
    if not only_first:
        return keys
    identity = list(n_values)[-1]
    for key in keys:
        n_pairs = len({(each[key], each[identity]) for each in facts})
        if n_values[key] == n_pairs == n_values[identity]:
            return [key]
    return []
