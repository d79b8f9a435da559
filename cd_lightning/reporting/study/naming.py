"""Names for models, datasets and variants, such that things which differ never share one."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import PurePath

from cd_lightning.reporting.anchors import Source
from cd_lightning.reporting.result import Result
from cd_lightning.reporting.study.records import grouped

_SIZE = re.compile(
    r"[-_](?:(\d+(?:\.\d+)?)([mb])|tiny|small|base|medium|large|x+l)(?![a-z\d])", re.I
)
# Each of these has its place in a model's or a dataset's name, or among the departures.
_NAMED = {
    *("llm", "revision", "random_weights", *asdict(Source(""))),
    *("noise", "quantization", "site", "chat_template", "probe", "standardize", "l2"),
    "class_weight",
}


def model_name(llm: str) -> str:
    return PurePath(llm).name or llm


def family_of(name: str) -> str:
    """Llama-2-7b-chat-hf is of Llama-2, and gpt2-large of gpt2."""
    return _SIZE.split(name)[0] or name


def size_in(name: str) -> int | None:
    size = _SIZE.search(name)
    return (
        round(float(size[1]) * {"m": 1e6, "b": 1e9}[size[2].lower()]) if size and size[1] else None
    )


def departures(result: Result) -> list[str]:
    settings = result.settings
    found = [
        result.transfer and f"trained on {model_name(result.transfer.trained_on)}",
        settings.noise and "noise",
        settings.quantization,
        settings.site != "mlp_input" and f"site {settings.site}",
        settings.chat_template and "chat template",
        settings.probe != "logistic" and f"{settings.probe} probe",
        settings.standardize and "standardized",
        settings.l2 != 1 and f"l2 {settings.l2}",
        settings.class_weight and f"class weight {settings.class_weight}",
    ]
    return [each for each in found if isinstance(each, str)]


def other_settings(result: Result) -> dict[str, object]:
    return {key: value for key, value in asdict(result.settings).items() if key not in _NAMED}


def told_apart(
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
