"""Checks of single settings, beyond their types. Each returns the checked value."""

import json
import math
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import yaml

from cd_lightning.config.errors import InputError
from cd_lightning.config.fields import Parser
from cd_lightning.config.wording import shown

MOST_REPEATS = 1000


def positive(kind: type, unit: str) -> Parser:
    def parse(flag: str, value: float) -> Any:
        if not 0 < float(value) < math.inf or not kind(value):
            raise InputError(f"{flag} is {value}. Pass a number of {unit}, or omit it.")
        return kind(value)

    return parse


def share(flag: str, value: float) -> float:
    if not 0 < float(value) < 1:
        raise InputError(f"{flag} is {value}. Pass a share such as 0.2.")
    return float(value)


def folds(flag: str, value: int | str | None) -> int | str | None:
    """A number of folds, or auto. None stands for one split."""
    text = str(value).lower()
    if text == "none":
        return None
    if text == "auto":
        return text
    if not text.isdecimal() or int(text) < 2:
        raise InputError(f"{flag} is {value}. Pass 2 or more, such as 5, or none for one split.")
    return int(text)


def repeats(flag: str, value: int) -> int:
    if int(value) > MOST_REPEATS:
        raise InputError(
            f"{flag} is {value}, and each repeat is a fit of its own. Pass at most "
            f"{MOST_REPEATS:,}, such as 10."
        )
    if int(value) < 2:
        raise InputError(f"{flag} is {value}. Pass 2 or more, such as 5, or omit it.")
    return int(value)


def missing_value(flag: str, value: str | float) -> str:
    text = str(value).lower()
    if text != "none" and not re.fullmatch(r"[+-]?[0-9]+(\.[0-9]*)?(e[+-]?[0-9]+)?", text):
        raise InputError(f"{flag} is {value!r}. Pass a number, such as -100, or none.")
    return text


def seed(flag: str, value: int | str) -> int:
    if not 0 <= int(value) < 2**32:
        raise InputError(f"{flag} is {value}. Pass a seed from 0 to {2**32 - 1}.")
    return int(value)


def _distinct_names(flag: str, value: Iterable[object], noun: str, example: str) -> list[str]:
    """A list's items as names. There must be at least one, and none may come twice."""
    names = list(map(str, value))
    if not names or len(set(names)) < len(names):
        raise InputError(f"{flag} must list each {noun} once, such as {example}.")
    return names


def labels(flag: str, value: Iterable[object]) -> list[str]:
    if isinstance(value, str):
        raise InputError(f"{flag} is {value!r}. Pass a list, such as [cat,dog].")
    return _distinct_names(flag, value, "label", "[cat,dog]")


def columns(flag: str, value: object) -> str | list[str]:
    """A column's name, or a list of two or more names."""
    if isinstance(value, str) or not isinstance(value, Iterable):
        return str(value)
    names = _distinct_names(flag, value, "column", "[latitude,longitude]")
    return names if len(names) > 1 else names[0]


def datasets(flag: str, value: object) -> str:
    """A dataset's name. A union of datasets is named by its list, as on the command line."""
    if isinstance(value, str | os.PathLike) or not isinstance(value, Iterable):
        return str(value)
    return union_name(_distinct_names(flag, value, "dataset", "[a.csv,b.csv]"))


def union_name(names: list[str]) -> str:
    if len(names) == 1:
        return names[0]
    is_plain = all(re.fullmatch(r"[\w./~+-]+", name) for name in names)
    spelled = ",".join(name if is_plain else json.dumps(name) for name in names)
    return f"[{spelled}]"


def members(dataset: str) -> list[str]:
    """The names of the datasets in a union. Any other dataset is its own only member."""
    if re.fullmatch(r"\[.+\]", dataset) and not os.path.exists(dataset):
        with suppress(yaml.YAMLError):
            return list(map(str, yaml.load(dataset, yaml.BaseLoader)))
    return [dataset]


def answers(flag: str, value: object) -> str | dict[str, str | list[str]]:
    """auto, one template for all rows, or for each label an answer or a list of them."""
    if isinstance(value, str) and (value == "auto" or re.search(r"\{[^{}:]+\}", value)):
        return value
    if isinstance(value, Mapping):
        lists = [each if isinstance(each, list) else [each] for each in value.values()]
        if all(own and all(isinstance(text, str) and text for text in own) for own in lists):
            return {str(label): answer for label, answer in value.items()}
    raise InputError(
        f"{flag} is {value!r}. Pass auto, or a text in quotes for each label, such as "
        """'{singular: " is", plural: " are"}'. `trace` also takes a column, as in " {capital}"."""
    )


def stops(flag: str, value: str | Iterable[object]) -> list[str]:
    """The texts at which a response ends. A typed \\n stands for a line end."""
    texts = [value] if isinstance(value, str) else list(map(str, value))
    if not all(texts):
        raise InputError(f"{flag} has an empty text. Pass [] for responses that end by themselves.")
    return [text.replace("\\n", "\n") for text in texts]


def by_name(flag: str, value: object) -> dict[str, Any] | None:
    if not isinstance(value, Mapping):
        raise InputError(f"{flag} is {value!r}. Pass names with their values, as {{name: value}}.")
    return {str(name): each for name, each in value.items()} or None


def template(_: str, value: str) -> str:
    if not re.search(r"\{[^{}]+\}", value):
        raise template_without_field(value)
    return value


def template_without_field(template: str) -> InputError:
    return InputError(
        f'--data.template "{shown(template)}" has no {{text}}, so every prompt would be the same. '
        "Put {text}, or a column's name in braces, where the text belongs."
    )


def penalties(flag: str, value: float | Iterable[float]) -> float | list[float]:
    """One λ, or a list of several. The list is sorted, so that the given order does not matter."""
    numbers = value if isinstance(value, Iterable) else [value]
    found = sorted(set(map(float, numbers)))
    if not found or not all(0 < each < math.inf for each in found):
        raise InputError(
            f"{flag} is {value}. Pass a positive number (the paper's is 1), or a list of them: "
            "without a penalty, rows that can be separated have no optimum."
        )
    return found if len(found) > 1 else found[0]


def class_weight(flag: str, value: object) -> str | dict[str, float] | None:
    if value is None or (isinstance(value, str) and value in ("auto", "balanced")):
        return value
    if isinstance(value, Mapping) and all(
        isinstance(each, int | float) and 0 < each < math.inf for each in value.values()
    ):
        return {str(label): float(weight) for label, weight in value.items()}
    raise InputError(
        f"{flag} is {value!r}. Pass auto, balanced, null for no weights, or positive weights by "
        "label, such as {spam: 5}."
    )
