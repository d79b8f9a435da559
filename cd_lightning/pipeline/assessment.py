"""From the test rows' scores to a run's result."""

from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from cd_lightning import __version__
from cd_lightning.analysis import projection
from cd_lightning.analysis.bands import bands
from cd_lightning.analysis.depths import Depths, with_intervals
from cd_lightning.analysis.doubts import Rows, doubts
from cd_lightning.analysis.notices import curve_notices, label_notices
from cd_lightning.analysis.points import blind_layers, depth_points
from cd_lightning.analysis.significance import Units
from cd_lightning.analysis.verdict import verdict
from cd_lightning.data.examples import Example
from cd_lightning.data.folds import shuffled_labels
from cd_lightning.data.overlap import Overlap
from cd_lightning.data.split import sample
from cd_lightning.pipeline.checkpoints import Trained
from cd_lightning.pipeline.planning import Plan
from cd_lightning.pipeline.serving import Server
from cd_lightning.probes.logits import log_odds, predictions
from cd_lightning.probes.metrics import layer_curves
from cd_lightning.probes.stack import ProbeStack
from cd_lightning.probes.weighting import class_weights
from cd_lightning.reporting.export import exported
from cd_lightning.reporting.projection import Projection
from cd_lightning.reporting.result import Baselines, Result, Statistics, Transfer
from cd_lightning.reporting.scores import Scores
from cd_lightning.reporting.settings import Provenance, library_versions


def assess(
    server: Server, trained: Trained, stack: ProbeStack, scores: Scores, statistics: bool
) -> Result:
    plan, classes = server.plan, trained.settings.classes
    curves = layer_curves(scores.logits, scores.labels)
    tested = scores.labels.bincount(minlength=len(classes)).tolist()
    majority = _majority_hits(plan, trained) / len(scores.ids)
    versions = {"cd_lightning": __version__, **library_versions()}
    result = Result(
        settings=replace(trained.settings, **vars(plan.settings), statistics=statistics),
        data=plan.reading,
        n_train=sum(trained.class_counts),
        n_test=len(scores.ids),
        n_truncated=plan.states.prompts.n_cut,
        curves=curves,
        points=depth_points(curves.accuracy, blind_layers(trained.state_scale), len(classes)),
        baselines=Baselines(majority),
        state_scale=trained.state_scale,
        extraction=server.supply.extraction,
        training=trained.outcome,
        warnings=[
            *server.notices(),
            *label_notices(classes, plan.reading.class_counts, tested, majority),
            *curve_notices(trained.outcome.converged, blind_layers(trained.state_scale)),
        ],
        provenance=Provenance(versions, server.ranks(), plan.fingerprints),
        transfer=_transfer(plan.overlap, trained, scores) if plan.overlap else None,
        exported=exported(stack.for_raw_states(), trained.settings),
        scored=scores.to_csv(),
        projected=_projection(server).to_csv(),
        n_parameters=plan.states.origin.parameters(),
    )
    return _with_statistics(result, plan, scores) if statistics else result


def _projection(server: Server) -> Projection:
    rows = sample(server.plan.split.test, projection.ROWS, server.plan.settings.seed)
    with threadpool_limits(1, "blas"):  # Its threads would fight with torch's.
        points = [projection.principal_components(each) for each in server.by_layer(rows)]
    return Projection([row.id for row in rows], [row.label for row in rows], np.array(points))


def _with_statistics(result: Result, plan: Plan, scores: Scores) -> Result:
    seed, classes = result.settings.seed, len(result.classes)
    labels, guesses = scores.labels.numpy(), predictions(scores.logits).numpy()
    units = Units(scores.units.numpy())
    depths = Depths(guesses == labels, labels, units, classes, blind_layers(result.state_scale))
    points, shares = with_intervals(depths.observed, depths.resampled(seed))
    band = bands(result.curves, guesses, log_odds(scores.logits).numpy(), labels, units, seed)
    assert points.peak is not None
    ceiling = max(band["accuracy"][points.peak.layer] or ())
    widest = max(high - low for low, high in filter(None, band["accuracy"]))
    control = selectivity = None
    if scores.control is not None:
        shuffled = shuffled_labels(plan.split.test_parts(), seed)
        right = predictions(scores.control).numpy() == [shuffled[each] for each in scores.ids]
        control, selectivity = right.mean(1).tolist(), (result.accuracy - right.mean(1)).tolist()
    text = _text_guesses(plan, result, scores.ids) == labels if plan.taught else None
    return replace(
        result,
        points=points,
        baselines=replace(result.baselines, text=None if text is None else float(text.mean())),
        statistics=Statistics(
            verdict=verdict(result.accuracy, points, depths.chance, ceiling),
            chance=depths.chance,
            n_units=len(units),
            point_shares=shares,
            control_accuracy=control,
            selectivity=selectivity,
            **{f"{name}_interval": each for name, each in band.items()},
        ),
        warnings=result.warnings + doubts(depths, text, classes, widest, _kind_of_test(result)),
    )


def _kind_of_test(result: Result) -> Rows:
    return (
        "transfer" if result.transfer else "by group" if result.settings.group_column else "by row"
    )


def _rounds(plan: Plan) -> list[tuple[list[Example], list[Example]]]:
    """The training and the test rows of each fold, or of the one split."""
    tested = [(part, {row.id for row in part}) for part in plan.split.test_parts()]
    return [([row for row in plan.taught if row.id not in ids], part) for part, ids in tested]


def _majority_hits(plan: Plan, trained: Trained) -> int:
    hits = 0
    for train, test in _rounds(plan):
        counts = np.bincount([row.label for row in train]) if train else trained.class_counts
        commonest = int(np.argmax(counts))
        hits += sum(row.label == commonest for row in test)
    return hits


def _text_guesses(plan: Plan, result: Result, ids: list[int]) -> NDArray[np.int64]:
    """From the texts as the LLM got them, which may be cut."""
    from cd_lightning.analysis.text_baseline import text_guesses  # Slow to import.

    guesses: dict[int, int] = {}
    for train, test in _rounds(plan):
        labels = [row.label for row in train]
        counts = torch.tensor(labels).bincount()
        weights = class_weights(result.settings.class_weight, result.classes, counts).tolist()
        old, new = ([plan.cut.get(row.id, row.text) for row in rows] for rows in (train, test))
        found = text_guesses(old, labels, weights, new).tolist()
        guesses.update(zip((row.id for row in test), found, strict=True))
    return np.array([guesses[each] for each in ids])


def _transfer(met: Overlap, trained: Trained, scores: Scores) -> Transfer:
    new = torch.tensor([row in met.unseen for row in scores.ids])
    unseen = layer_curves(scores.logits[..., new], scores.labels[new]) if met.unseen else None
    return Transfer(trained.settings.dataset, met.prompts, met.groups, len(met.unseen), unseen)
