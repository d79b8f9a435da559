"""The scores of each target, where a run's own are the mean over several."""

from dataclasses import replace

from cd_lightning.analysis.depth import concept_depth
from cd_lightning.analysis.metrics import measure_and_resample
from cd_lightning.config.errors import InputError
from cd_lightning.reporting.study.records import Target
from cd_lightning.runs.record import RunRecord
from cd_lightning.runs.scores import stored_scores


def scored_targets(result: RunRecord) -> list[Target]:
    """Scores each of several targets alone. Empty for one target, or without test_scores.csv."""
    names = result.settings.label_columns
    if len(names) < 2:
        return []
    try:
        scores = stored_scores(result)
    except InputError:
        return []
    targets = []
    for at, name in enumerate(names):
        own = replace(scores, labels=scores.labels[:, [at]], outputs=scores.outputs[:, [at]])
        curves = measure_and_resample(own, result.metrics, result.settings.seed)
        stored = {metric: curve.stored() for metric, curve in curves.items()}
        targets.append(Target(name, stored, concept_depth(curves[result.metric])))
    return targets
