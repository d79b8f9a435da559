"""The tables with a row for every run: its points, and the paper's table 3."""

import math

from cd_lightning.data.writers import Cell
from cd_lightning.reporting.study.records import METRICS, Run, Study
from cd_lightning.reporting.study.table import Table

PLACES = {"first": 0.0, "25%": 0.25, "50%": 0.5, "67%": 0.67, "83%": 0.83, "last": 1.0}
_POINTS = ("jump", "significant_jump", "comprehension", "saturation", "converge")


def layers_at(n_layers: int) -> list[int]:
    """The layers whose depth is nearest to `PLACES`, and of two the later."""
    return [min(math.floor(depth * n_layers + 0.5), n_layers - 1) for depth in PLACES.values()]


def table_3(study: Study) -> Table:
    rows: list[list[Cell]] = []
    for run in study.runs:
        layers = layers_at(run.n_layers)
        for metric, title in METRICS.items():
            values = [run.metrics[metric][layer] for layer in layers]
            scores = [None if each is None else float(each) for each in values]
            rows.append([*_names(run), title, *scores, " ".join(map(str, layers))])
    caption = "Accuracy, F1 and AUC at six depths. The last column has their layers, from 0."
    return Table(
        "table3", caption, ["dataset", "model", "variant", "metric", *PLACES, "layers"], rows
    )


def points_table(study: Study) -> Table:
    rows: list[list[Cell]] = []
    for run in study.runs:
        result, peak = run.result, run.points.peak
        assert peak is not None
        depths = [getattr(getattr(run.points, name), "depth", None) for name in _POINTS]
        verdict = result.verdict.type if result and result.verdict else None
        counts = [run.n_layers, result.n_test if result else None]
        words = result.baselines.text if result else None
        rows.append(
            [*_names(run), *counts, verdict, words, float(peak.accuracy), peak.depth, *depths]
        )
    header = ["dataset", "model", "variant", "layers", "test rows", "verdict", "words alone"]
    header += ["peak accuracy", "peak", *(name.replace("_", " ") for name in _POINTS)]
    caption = "Each run's points, as depths. An empty cell is a point that the curve does not have."
    return Table("points", caption, header, rows)


def _names(run: Run) -> list[Cell]:
    return [run.dataset, run.model, run.variant]
