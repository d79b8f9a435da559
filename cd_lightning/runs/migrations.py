"""All that is known of earlier releases: how their files and their configs are read today.

A migration keeps what was stored, and the defaults that have changed since. It repeats no guess
about input that is refused today: such input gets today's refusal, with the flag that settles it.
The caches are not migrated, since each version has a folder of its own.
"""

import csv
import io
import json
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import yaml

from cd_lightning.config.errors import InputError
from cd_lightning.config.settings import DEFAULT_NEW_TOKENS, PAPERS_TEST_SIZE
from cd_lightning.data.examples import fingerprint
from cd_lightning.data.split import Split
from cd_lightning.runs.record import SCORES
from cd_lightning.stats.by_class import ClassScores
from cd_lightning.stats.curve import Curve
from cd_lightning.stats.metrics import measure_and_resample
from cd_lightning.stats.points import Points, constant_layers

if TYPE_CHECKING:
    from cd_lightning.runs.record import RunRecord

Run = TypeVar("Run", bound="RunRecord")
Content = dict[str, Any]
# Up to format 2, a {} in the texts stayed, and contrast pairs were read without their prompt.
_EARLIER_ROW_FLAGS = {"subject_column": "none", "prompt_column": "none"}
_HEADER = b"# lightning.pytorch=="  # Begins a config that a release up to format 3 wrote.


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
        "max_new_tokens": DEFAULT_NEW_TOKENS,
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


def _with_behaviour(old: Content) -> Content:
    """Up to format 3, only a warning said that the LLM's answers do not follow the labels."""
    if not old.get("causal"):
        return old
    has_behaviour = all(each["code"] != "no_behaviour" for each in old["warnings"])
    return old | {"causal": old["causal"] | {"has_behaviour": has_behaviour}}


def _with_earlier_defaults(old: Content) -> Content:
    """Up to format 3, a test size of 0.2 asked for no split, and references were taken as typed."""
    flags = old["row_flags"]
    if flags.get("reference_column"):
        flags = flags | {"reference_separator": "none", "missing_value": "none"}
    return old | {"row_flags": flags | _earlier_split(flags)}


def _earlier_split(flags: Content) -> Content:
    """Today's flags for what `folds` and `test_size` meant up to format 3."""
    size = flags.get("test_size")
    return {"folds": flags.get("folds"), "test_size": None if size == PAPERS_TEST_SIZE else size}


def _with_earlier_twins(old: Content) -> Content:
    """A trace of format 1 patched twins of any lengths, and without groups drew them at random."""
    settings = old["settings"] | {"unequal_spans": "last"}
    return old | {"settings": settings, "pairing": "random" if old["twins_are_drawn"] else "groups"}


MIGRATIONS: dict[str, list[Callable[[Content], Content]]] = {
    "run": [_with_its_metric, _with_chances_and_layer, _with_behaviour],
    "checkpoint": [_with_its_own_labels, _with_earlier_rows, _with_earlier_defaults],
    "anchor": [],
    "cell": [],
    "trace": [_with_earlier_twins],
}
"""For each kind of file, the steps from format 1 to 2, from 2 to 3, and so on.

To change a format, append a step that turns the old content into the new. A new setting needs
none if its default is what old runs did.
"""


def implied_flags(config: Path, command: str = "fit") -> Content:
    """The flags that a run's config.yaml of formats 1 to 3 implies. Empty for any other config.

    Such a config names no version. It lists every flag of its release, so one that lacks a flag is
    older than that flag. What `auto` stood for is taken from the results beside it.
    """
    flags: Content = {}
    # The parser reports an unreadable config, and the results may be elsewhere.
    with suppress(OSError, ValueError, KeyError, TypeError, yaml.YAMLError):
        content = config.read_bytes()
        if not content.startswith(_HEADER):
            return {}
        saved = yaml.safe_load(content)
        flags = {f"data.{name}": value for name, value in _earlier_split(saved["data"]).items()}
        if command == "trace":
            flags["data.folds"] = flags["data.folds"] or "auto"
            flags["data.unequal_spans"] = "last"
            # It patched only its test rows, and took folds where the rows were few.
            folds = json.loads(config.with_name("trace.json").read_bytes())["settings"]["folds"]
            if folds:
                flags["data.folds"] = folds
            elif not saved["data"]["split_column"]:
                flags["data.test_size"] = saved["data"]["test_size"]
        if "l2_per_target" in saved["model"]:
            return flags
        flags |= {f"data.{name}": value for name, value in _EARLIER_ROW_FLAGS.items()}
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
    flags["data.folds"] = None  # Any folds or test size that the run has were asked for.
    del flags["data.test_size"]
    if "model.l2_per_target" not in flags:  # Format 3.
        return flags
    flags.pop("model.metric", None)  # The run's settings have `auto`, as today.
    return flags | {"model.standardize": False, "model.class_weight": None}


def completed(run: Run, content: Content) -> Run:
    """A stored run with its concept depth. Format 1 lacks that, but has the scores that give it."""
    from cd_lightning.runs.scores import stored_scores

    if "concept_depth" not in content:
        with suppress(InputError):
            scores = stored_scores(run)
            curves = measure_and_resample(scores, [run.metric], run.settings.seed)
            return run.with_headline(curves[run.metric], scores)
    return run


def earlier_grades(run: "RunRecord") -> Content:
    """What a checkpoint of format 3 lacks of the grades that the grader of its release gave.

    They are in the run's responses.csv, unless its user has changed them there.
    """
    responses = run.parts.get("responses")
    if responses is None or responses.grader != "references":
        return {}
    with suppress(KeyError, ValueError, csv.Error):
        rows = csv.DictReader(io.StringIO(run.files["responses.csv"].decode("utf-8-sig")))
        grades = {int(row["id"]): row["label"] == "right" for row in rows}
        if (len(grades), sum(grades.values())) == (responses.n_rows, responses.n_right):
            return {"own_grades": grades, "grader": responses.grader}
    return {}


def on_unseen_rows(result: Run) -> Run:
    """Restricts a `test` of format 1 or 2 to the rows that were not seen in training.

    What was computed only on all rows, such as significance and baselines, is dropped.
    """
    from cd_lightning.runs.record import ByName, Significance

    transfer = result.transfer
    if transfer is None or transfer.n_unseen == result.n_test:
        return result
    no_values: list[float | None] = [None] * result.n_layers
    curves = {}
    for name, of_all_rows in result.metrics.items():
        values = transfer.unseen[name] if transfer.unseen else no_values
        chance = transfer.unseen_chance if name == result.metric else of_all_rows.chance
        curves[name] = Curve(name, values, chance)
    points = Points()
    if transfer.unseen:
        plain = curves[result.task.plain_metric]
        points = result.task.points(plain, constant_layers(result.state_scale))
    return replace(
        result,
        n_test=transfer.n_unseen,
        curves=curves,
        points=points,
        concept_depth=transfer.unseen_depth,
        significance=Significance(),
        baselines=ByName(),
        beats={},
        by_class=ClassScores(),
        files={name: each for name, each in result.files.items() if name != SCORES},
    )


def earlier_fingerprint(split: Split) -> str:
    """A split's fingerprint in formats 1 and 2, which hashed a long sentence for each word."""
    return fingerprint(split.train, *split.test_parts(), longest=math.inf)
