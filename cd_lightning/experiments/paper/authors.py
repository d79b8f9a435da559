"""The result files of the paper's own code: {"Acc": [...], "F1": [...], "AUC": [...]}."""

import json
import math
import re
from pathlib import Path

from cd_lightning.config.errors import InputError, described
from cd_lightning.experiments.paper.published import TABLE_5
from cd_lightning.report.naming import SIZE, family_of
from cd_lightning.report.study import Concept, Run
from cd_lightning.stats.curve import Curve
from cd_lightning.stats.points import depth_points

_KEYS = {"accuracy": "Acc", "f1": "F1", "auc": "AUC"}
_NAME = re.compile(
    r"(?P<dataset>common_claim|[^_]+)_(?P<model>.+?)"
    r"(_(?P<bits>8|16|32))?(_(?P<noise>(non-)?noise))?(_(?P<probe>LR|RF))?"
)
# The authors' prompts and split differ from ours, so their curves are labelled as theirs.
_SUFFIX = " (authors' code)"
_SNIFFED_BYTES = 2**16


def is_authors_file(path: Path) -> bool:
    if path.suffix != ".json":
        return False
    try:
        with path.open("rb") as file:
            return b'"Acc"' in file.read(_SNIFFED_BYTES).replace(b"\0", b"")  # In UTF-16 too.
    except OSError:
        return False


def read_authors(path: Path) -> Run:
    """A file of the authors' code as a run. Its name is all that says what was run."""
    metrics = _metrics(path)
    name = _NAME.fullmatch(path.stem)
    if name is None:
        raise InputError(f"{path} does not say what was run. Name it DATASET_MODEL.json.")
    lowered = name["dataset"].lower()
    catalogue_name = "common_claim" if lowered == "common" else lowered
    dataset = catalogue_name if catalogue_name in TABLE_5 else name["dataset"]
    bits = f"{name['bits'] or 32}-bit"
    departures = []
    if bits != "32-bit":
        departures.append(bits)
    if name["noise"] == "noise":
        departures.append("noise")
    if name["probe"] == "RF":
        departures.append("random forest")
    return Run(
        model=name["model"] + _SUFFIX,
        dataset=dataset,
        variant=", ".join(departures) or bits,
        departures=departures,
        family=family_of(name["model"]) + _SUFFIX,
        n_parameters=size_in(name["model"]),
        source=Concept(dataset),
        metrics=metrics,
        points=depth_points([each or 0.0 for each in metrics["accuracy"].values]),
        path=path,
    )


def _metrics(path: Path) -> dict[str, Curve]:
    form = 'The authors\' files hold {"Acc": [...], "F1": [...], "AUC": [...]}'
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"Cannot read {path}: {described(error)}. {form}.") from error
    if (
        not isinstance(content, dict)
        or not isinstance(content.get("Acc"), list)
        or not content["Acc"]
    ):
        raise InputError(f"{path} has no accuracies. {form}.")
    layers = len(content["Acc"])
    metrics = {}
    for metric, key in _KEYS.items():
        values = content.get(key) or [None] * layers
        if not isinstance(values, list) or len(values) != layers:
            raise InputError(f"{key} in {path} needs a value for each of Acc's {layers} layers.")
        found = [None if isinstance(each, float) and math.isnan(each) else each for each in values]
        for layer, value in enumerate(found):
            is_share = type(value) in (int, float) and 0 <= value <= 1  # type: ignore[operator]
            if not is_share and (value is not None or key == "Acc"):
                raise InputError(f"{key} of layer {layer} in {path} must be a number from 0 to 1.")
        metrics[metric] = Curve(metric, found)
    return metrics


def size_in(name: str) -> int | None:
    size = SIZE.search(name)
    if size is None or not size[1]:
        return None
    unit = {"m": 1e6, "b": 1e9}[size[2].lower()]
    return round(float(size[1]) * unit)
