"""The versions of the stored files, and the one table of migrations between them.

The caches are not migrated: each version has a folder of its own. Nor is config.yaml, which has no
version number: see `configs.py`.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

from cd_lightning.config.errors import InputError, described

Record = TypeVar("Record")
Content = dict[str, Any]


def _with_tokens_unchanged(old: Content) -> Content:
    """In format 1, prompts had the special tokens that the tokenizer gave them."""
    return old | {"settings": old["settings"] | {"special_tokens": "unchanged"}}


def _with_its_own_labels(old: Content) -> Content:
    """In format 1, -1 was always a label, so a run that had it must now ask for it."""
    new = _with_tokens_unchanged(old)
    classes = old["settings"]["classes"]
    if len(classes) > 2 and {"-1", "-100"}.intersection(classes):
        new["row_flags"] = old["row_flags"] | {"classes": classes}
    return new


def _with_its_metric(old: Content) -> Content:
    """Format 1 names no metric. A run that was warned of imbalance is read by balanced accuracy."""
    is_imbalanced = any(each["code"] == "imbalanced" for each in old["warnings"])
    metric = "balanced_accuracy" if is_imbalanced else "accuracy"
    new = {"metric": metric} | _with_tokens_unchanged(old)
    if new["metric"] == "accuracy":  # The baseline and the control were in accuracy alone.
        new["baselines"] = {"text_score": old["baselines"].get("text")} | old["baselines"]
        new.setdefault("control_score", old.get("control_accuracy"))
    return new


def _with_earlier_settings(old: Content) -> Content:
    """Up to format 2, targets shared their λ, and a column's span was its last occurrence."""
    has_several_targets = isinstance(old["settings"].get("label_column"), list)
    has_span = old["settings"].get("span", "prompt") != "prompt"
    unwritten = {
        "task": "classification",
        "l2_per_target": not has_several_targets,
        "occurrence": "last" if has_span else None,
    }
    return old | {"settings": unwritten | old["settings"]}


def _with_chances_and_layer(old: Content) -> Content:
    """Up to format 2, only the headline had a stored chance, and `predict` took the plain peak."""
    chances: Content = {"auc": 0.5, "r2": 0.0, "spearman": 0.0, "effect": 0.0, "random_effect": 0.0}
    if classes := old["settings"]["classes"]:
        chances |= {"accuracy": old.get("chance"), "balanced_accuracy": 1 / len(classes)}
    layer = old["training"]["best_layer"]
    if layer is None and old["peak"] is not None:
        layer = old["peak"]["layer"]
    return _with_earlier_settings(old) | {"chances": chances, "predict_layer": layer}


MIGRATIONS: dict[str, list[Callable[[Content], Content]]] = {
    "run": [_with_its_metric, _with_chances_and_layer],
    "checkpoint": [_with_its_own_labels, _with_earlier_settings],
    "anchor": [],
    "cell": [],
    "trace": [],
}
"""For each kind of file, the steps from format 1 to 2, from 2 to 3, and so on.

To change a format, append a step that turns the old content into the new. A new setting needs
none if its default is what old runs did.
"""


def stamped(kind: str, content: Content) -> Content:
    """The content with the current format number of its `kind` added."""
    return {"format": 1 + len(MIGRATIONS[kind]), **content}


def migrated(kind: str, content: Content, name: object) -> Content:
    """Converts stored content to the current format. `name` names the file in an error."""
    steps = MIGRATIONS[kind]
    version = content["format"]
    if version > 1 + len(steps):
        raise InputError(f"{name} is from a newer cd_lightning. Upgrade to read it.")
    for step in steps[version - 1 :]:
        content = step(content)
    return content


def stored_json(kind: str, content: Content) -> bytes:
    """The bytes of a JSON file with its format number. Objects are written as their attributes."""
    text = json.dumps(stamped(kind, content), indent=2, allow_nan=False, default=vars)
    return text.encode() + b"\n"


@contextmanager
def reading_stored(file: Path, kind: str) -> Iterator[Content]:
    """Gives a JSON file's migrated content. An error in the block is reported as a damaged file."""
    try:
        yield migrated(kind, json.loads(file.read_bytes()), file)
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(
            f"{file} is not a result of cd_lightning, or is damaged: {described(error)}."
        ) from error


def from_plain(kind: type[Record], content: object) -> Record:
    """A checked record from dictionaries and lists. A ValueError names the first bad field."""
    import pydantic  # Slow to import.

    try:
        record: Record = _adapter(cast(type, kind)).validate_python(content)
        return record
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise ValueError(f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from error


@cache
def _adapter(kind: type) -> Any:
    """pydantic's validator of a record, which takes far longer to build than to use."""
    import pydantic  # Slow to import.

    return pydantic.TypeAdapter(kind)
