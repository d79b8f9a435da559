"""All that is known of earlier releases: how their files and their configs are read today.

A migration keeps what was stored, and the defaults that have changed since. It repeats no guess
about input that is refused today: such input gets today's refusal, with the flag that settles it.
The caches are not migrated, since each version has a folder of its own.
"""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

Content = dict[str, Any]
# Up to format 2, a {} in the texts stayed, and contrast pairs were read without their prompt.
_EARLIER_ROW_FLAGS = {"subject_column": "none", "prompt_column": "none"}
_HEADER = b"# lightning.pytorch=="  # Begins a config that was written out whole.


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


def _with_earlier_rows(old: Content) -> Content:
    return _with_earlier_settings(old) | {"row_flags": _EARLIER_ROW_FLAGS | old["row_flags"]}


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
    "checkpoint": [_with_its_own_labels, _with_earlier_rows],
    "anchor": [],
    "cell": [],
    "trace": [],
}
"""For each kind of file, the steps from format 1 to 2, from 2 to 3, and so on.

To change a format, append a step that turns the old content into the new. A new setting needs
none if its default is what old runs did.
"""


def implied_flags(config: Path) -> Content:
    """The flags that a run's config.yaml of format 1 or 2 implies. Empty for any other config.

    A config has no format number. It lists every flag of its release, so one that lacks a flag is
    older than that flag. What `auto` stood for is taken from the results beside it.
    """
    flags: Content = {}
    # The parser reports an unreadable config, and the results may be elsewhere.
    with suppress(OSError, ValueError, KeyError, TypeError, yaml.YAMLError):
        content = config.read_bytes()
        if not content.startswith(_HEADER):
            return {}
        saved = yaml.safe_load(content)
        if "l2_per_target" in saved["model"]:
            return {}
        flags = {f"data.{name}": value for name, value in _EARLIER_ROW_FLAGS.items()}
        flags["model.l2_per_target"] = False
        run = _with_its_metric(json.loads(config.with_name("results.json").read_bytes()))
        settings = run["settings"]
        if saved["data"]["dtype"] == "auto" and settings["dtype"] != "float32":
            flags["data.dtype"] = settings["dtype"]  # Any GPU took 16 bits.
        was_imbalanced = run["metric"] == "balanced_accuracy" and len(settings["classes"]) > 2
        if saved["model"].get("metric", "auto") == "auto" and was_imbalanced:
            flags["model.metric"] = run["metric"]  # Several labels counted as imbalanced sooner.
    return flags


def defaults_of(config: Path) -> Content:
    """The defaults that a run was made under, where they are not today's. `config` is the run's."""
    flags = implied_flags(config)
    if not flags:
        return {}
    flags.pop("model.metric", None)  # The run's settings have `auto`, as today.
    return flags | {"model.standardize": False, "model.class_weight": None}
