"""Names for models, datasets and variants, such that things which differ never share one."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import PurePath

from cd_lightning.config.fields import Tag, non_default, tagged
from cd_lightning.config.settings import PAPERS_L2, PAPERS_SITE, Settings
from cd_lightning.reporting.result import Result
from cd_lightning.reporting.study.records import grouped
from cd_lightning.runs.anchors import Concept

_SIZE = re.compile(
    r"[-_](?:(\d+(?:\.\d+)?)([mb])|tiny|small|base|medium|large|x+l)(?![a-z\d])", re.I
)
# Each of these has its place in a model's or a dataset's name.
_IN_NAMES = {
    "llm",
    "revision",
    "random_weights",
    "template",
    "special_tokens",
    *asdict(Concept("")),
}


def model_name(llm: str) -> str:
    return PurePath(llm).name or llm


def family_of(name: str) -> str:
    """A model's name without its size: Llama-2 for Llama-2-7b-chat-hf, gpt2 for gpt2-large."""
    return _SIZE.split(name)[0] or name


def size_in(name: str) -> int | None:
    size = _SIZE.search(name)
    return (
        round(float(size[1]) * {"m": 1e6, "b": 1e9}[size[2].lower()]) if size and size[1] else None
    )


def departures(result: Result) -> list[str]:
    """The ways in which a run departs from the paper's usual one, but for its template."""
    settings, words = result.settings, _departure_words()
    found = [f"trained on {model_name(result.transfer.trained_on)}"] if result.transfer else []
    usual = {
        "site": PAPERS_SITE,
        "pooling": "last",
        "l2": None if settings.is_regression else PAPERS_L2,
    }
    for name, value in non_default(settings, Tag.STATES | Tag.PROBES).items():
        if name in words and value != usual.get(name):
            found.append(words[name].format(name=name, value=value))
    found += ["EOS kept"] * (settings.special_tokens == "keep_eos")
    return found + [f"cut to {settings.max_tokens} tokens"] * bool(result.n_truncated)


def other_settings(result: Result) -> dict[str, object]:
    """The settings that stand neither in a name nor among the departures."""
    named = {*_IN_NAMES, *_departure_words()}
    return {key: value for key, value in vars(result.settings).items() if key not in named}


def _departure_words() -> dict[str, str]:
    settings = tagged(Settings, Tag.STATES | Tag.PROBES)
    return {each.name: words for each in settings if (words := each.metadata["departure"])}


def disambiguated(
    names: Sequence[str], facts: Sequence[Mapping[str, object]], only_first: bool = False
) -> list[str]:
    """Adds to a name the facts in which its bearers differ, or `only_first` that parts them all."""
    told = list(names)
    for name, places in grouped(range(len(names)), names.__getitem__).items():
        known = [facts[at] for at in places if facts[at]]
        kinds = {key: len({repr(each[key]) for each in known}) for key in (known or [{}])[0]}
        keys = [key for key, count in kinds.items() if count > 1]
        if only_first:  # The last fact decides what differs, and the others read better.
            *_, last = kinds or [""]
            pairs = {key: len({(each[key], each[last]) for each in known}) for key in keys}
            keys = [key for key in keys if kinds[key] == pairs[key] == kinds[last]][:1]
        for at in places if keys else ():
            added = ", ".join(f"{key} {facts[at][key]}".strip() for key in keys if facts[at])
            told[at] = f"{name} ({added})" if added else name
    return told
