"""A run's answer in at most three sentences, and the warnings that a reader needs beside it."""

import re
from dataclasses import replace

from cd_lightning.config.errors import Notice
from cd_lightning.config.wording import capitalized
from cd_lightning.runs.record import RunRecord
from cd_lightning.runs.severity import grave
from cd_lightning.stats.metrics import METRICS
from cd_lightning.stats.verdict import read_from


def conclusion(run: RunRecord) -> str:
    """The run's answer: its verdict, or with the statistics off only its depth and its parts."""
    if verdict := run.significance.verdict:
        return verdict.sentence
    opening = "The labels cannot be read significantly better than by chance."
    if point := run.concept_depth:
        where = read_from(point, run.n_layers)
        opening = f"The labels can be read {where}, where {run.metric_words} is {point.score:z.2f}."
    return _with_parts(run, opening)


def with_whole_answer(run: RunRecord) -> RunRecord:
    """The finished record, whose verdict has what the further baselines and the parts say."""
    if (verdict := run.significance.verdict) is None:
        return run
    verdict = replace(verdict, sentence=_with_parts(run, verdict.sentence))
    return replace(run, significance=replace(run.significance, verdict=verdict))


def cautions(run: RunRecord) -> list[Notice]:
    """The warnings that change what may be quoted, less those that the answer gives itself."""
    is_said = {
        "text_baseline": "bag of words" in conclusion(run),  # An earlier release's may not.
        "no_behaviour": True,
        "below_chance": run.verdict_type == "inverted",
        "few_test_rows": run.verdict_type == "undecided" and run.concept_depth is None,
        "imbalanced": run.metric != run.task.plain_metric,  # Imbalance sways no other metric.
    }
    return [each for each in grave(run.warnings) if not is_said.get(each.code)]


def _with_parts(run: RunRecord, sentences: str) -> str:
    """The sentences on the curve, after the parts' openings and before one more sentence."""
    parts = run.parts.values()
    for labels in filter(None, (part.own_labels(run) for part in parts)):
        sentences = re.sub("^The labels", capitalized(labels.words), sentences)
    first = _joined([*(part.opening() for part in parts), sentences])
    last = _joined([_against_baselines(run), *(part.sentence(run) for part in parts)])
    return f"{first} {last}".strip()


def _joined(said: list[str]) -> str:
    """Several sentences as one, with semicolons between them."""
    clauses = [each.removesuffix(".") for each in said if each]
    # A capital that another follows, as in "LLM", is not just the start of a sentence.
    later = [each[0].lower() + each[1:] if each[1:2].islower() else each for each in clauses[1:]]
    return "; ".join([*clauses[:1], *later]) + "." if clauses else ""


def _against_baselines(run: RunRecord) -> str:
    """Which of the baselines beside the bag of words the probe beats, and from which layer."""
    if not run.settings.statistics:
        return ""
    beaten = []
    unbeaten = []
    depth = run.concept_depth
    for kind in run.baseline_kinds:
        metric = run.metric if kind.is_in_metric else run.task.ranking_metric
        score = run.baselines.get(f"{kind.name}_score" if kind.is_in_metric else kind.name)
        place = run.beats[kind.name]
        casts_doubt = depth is not None and (place is None or place.layer > depth.layer)
        if score is None or not (kind.is_always_told or casts_doubt):
            continue
        words = f"{kind.words} ({METRICS[metric].words} {score:z.2f})"
        if place:
            beaten.append(f"{words} from layer {place.layer}")
        else:
            unbeaten.append(words)
    clauses = [f"beats {' and '.join(beaten)}"] if beaten else []
    if unbeaten:
        clauses.append(f"does not significantly beat {' or '.join(unbeaten)}")
    return f"The probe {', but '.join(clauses)}." if clauses else ""
