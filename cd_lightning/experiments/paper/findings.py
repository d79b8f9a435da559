"""What a study shows, in sentences: one section for each of the paper's remarks."""

from collections.abc import Sequence

from cd_lightning.config.wording import counted
from cd_lightning.experiments.paper import published
from cd_lightning.experiments.paper.difficulty import mixed_runs, one_sided
from cd_lightning.report.chapters import Finding
from cd_lightning.report.contrasts import Contrast, PairKind
from cd_lightning.report.study import Run, Study, grouped, score_words
from cd_lightning.report.tables import Table

_VERDICTS = {
    "early": "Read early",
    "sudden": "Read after a sudden rise",
    "gradual": "Read after a gradual rise",
    "lexical": "Read no better than from a bag of words",
    "hard": "Hard",
    "inverted": "Inverted",
    "shifted": "Shifted",
    "undecided": "Undecided",
    None: "Without a verdict",
}
_CHANGE_WORDS = {
    "concept_depth": ("The concept depth is", "later", "earlier"),
    "peak": ("The peak {score} is", "higher", "lower"),
}
_TITLES: dict[PairKind, str] = {
    "size": "Larger models of one family",
    "family": "Families at about one size",
    "variant": "Variants on the same rows",
}


def findings(study: Study, contrasts: Sequence[Contrast], correlations: Table) -> list[Finding]:
    verdicts = [(name, _verdicts(name, runs)) for name, runs in study.rows.items()]
    found = [Finding("Where each concept can be read", verdicts)]
    for kind, title in _TITLES.items():
        pairs = grouped((each for each in contrasts if each.kind == kind), lambda each: each.names)
        found.append(
            Finding(title, [(f"{b} against {a}", _changes(v)) for (a, b), v in pairs.items()])
        )
    doubts = [(model, f"As an anchor, it {words}") for model, words in one_sided(study)]
    doubts += [(model, f"It {words}") for model, words in mixed_runs(study, correlations.rows)]
    agreements = [
        (
            f"Probes of {model}, against {anchor}",
            f"Over {count} datasets, the rank correlation is {_rho(*numbers[:2])} with the "
            f"peak score, and {_rho(*numbers[2:4])} with the concept depth.",
        )
        for anchor, model, count, *numbers in correlations.rows
    ]
    found.append(Finding("Probes and anchors", [*doubts, *agreements]))
    return [each for each in found if each.items]


def _verdicts(row: str, runs: Sequence[Run]) -> str:
    by_type = grouped(runs, lambda run: run.verdict)
    sentences = []
    for kind, words in _VERDICTS.items():
        if kind in by_type:
            listed = "; ".join(_depth_and_peak(run, row) for run in by_type[kind])
            sentences.append(f"{words}: {listed}.")
    judged = (run for run in runs if run.verdict and not run.own_labels)
    known = [run for run in judged if run.source.dataset in published.TYPES]
    if known:
        same = sum(run.verdict == published.TYPES[run.source.dataset] for run in known)
        sentences.append(f"The type is the paper's on {same} of {counted(len(known), 'dataset')}.")
    return " ".join(sentences)


def _depth_and_peak(run: Run, row: str) -> str:
    point = run.concept_depth
    peak = run.measure("peak")
    parts = run.differences_from(row)
    if point:
        parts.append(f"layer {point.layer} of {run.n_layers}")
    if peak:
        parts.append(f"peak {run.score_words} {peak[0]:z.2f}")
    return f"{run.heading} ({', '.join(parts)})" if parts else run.heading


def _changes(contrasts: Sequence[Contrast]) -> str:
    """A sentence each on how the concept depth and the peak change, dataset by dataset."""
    score = score_words(contrast.first for contrast in contrasts)
    sentences = []
    for name, (start, more, less) in _CHANGE_WORDS.items():
        by_direction: dict[str, list[str]] = {}
        for contrast in contrasts:
            direction = _direction(contrast, name, more, less)
            by_direction.setdefault(direction, []).append(_change(contrast, name))
        clear_first = sorted(by_direction, key=lambda direction: direction not in (more, less))
        parts = [f"{words} on {', '.join(by_direction[words])}" for words in clear_first]
        sentences.append(f"{start.format(score=score)} {'; '.join(parts)}.")
    return " ".join(sentences)


def _direction(contrast: Contrast, name: str, more: str, less: str) -> str:
    """Words for the sign of a difference. It has one only if its interval excludes 0."""
    change = contrast.differences[name]
    if change.difference is None:
        return "not there in both runs"
    if change.interval is None:
        return "not tested, for lack of shared test rows and labels,"
    if change.interval[0] > 0:
        return more
    if change.interval[1] < 0:
        return less
    return "not told apart"


def _change(contrast: Contrast, name: str) -> str:
    change = contrast.differences[name].difference
    return contrast.first.heading + ("" if change is None else f" ({change:+z.2f})")


def _rho(value: object, p: object) -> str:
    return "undefined" if value is None else f"{value:+.2f} (p = {p:.2g})"
