"""What a study shows, in sentences: one section for each of the paper's remarks."""

from collections.abc import Sequence
from dataclasses import dataclass

from cd_lightning.config.wording import counted
from cd_lightning.reporting.study import paper
from cd_lightning.reporting.study.contrasts import Contrast, Kind
from cd_lightning.reporting.study.difficulty import one_sided
from cd_lightning.reporting.study.records import Run, Study, by_model, grouped
from cd_lightning.reporting.study.table import Table

_VERDICTS = {
    "early": "Read early",
    "sudden": "Read after a sudden rise",
    "gradual": "Read after a gradual rise",
    "lexical": "Read no better than from the words alone",
    "hard": "Hard",
    "inverted": "Inverted",
    "shifted": "Shifted",
    "undecided": "Undecided",
    None: "Without a verdict",
}
_WAYS = {
    "concept_depth": ("The concept depth is", "later", "earlier"),
    "peak": ("The peak score is", "higher", "lower"),
}
_TITLES: dict[Kind, str] = {
    "size": "Larger models of one family",
    "family": "Families at about one size",
    "variant": "Variants on the same rows",
}


@dataclass(frozen=True)
class Finding:
    """A section of the findings. `items` are each a subject, and what was found of it."""

    title: str
    items: list[tuple[str, str]]


def findings(study: Study, contrasts: Sequence[Contrast], correlations: Table) -> list[Finding]:
    models = by_model(study.distinct)
    found = [Finding("Where each concept can be read", [(k, _types(v)) for k, v in models.items()])]
    for kind, title in _TITLES.items():
        pairs = grouped((each for each in contrasts if each.kind == kind), lambda each: each.names)
        found.append(
            Finding(title, [(f"{b} against {a}", _changes(v)) for (a, b), v in pairs.items()])
        )
    doubts = [(model, f"As an anchor, it {words}") for model, words in one_sided(study)]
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


def _types(runs: Sequence[Run]) -> str:
    by_type = grouped(runs, lambda run: run.verdict)
    sentences = []
    for kind, words in _VERDICTS.items():
        if kind in by_type:
            sentences.append(f"{words}: {'; '.join(map(_gist, by_type[kind]))}.")
    known = [run for run in runs if run.source.dataset in paper.TYPES and run.verdict]
    if known:
        same = sum(run.verdict == paper.TYPES[run.source.dataset] for run in known)
        sentences.append(f"The type is the paper's on {same} of {counted(len(known), 'dataset')}.")
    return " ".join(sentences)


def _gist(run: Run) -> str:
    point = run.concept_depth
    peak = run.measure("peak")
    parts = [f"layer {point.layer} of {run.n_layers}"] if point else []
    parts += [f"peak {peak[0]:.2f}"] if peak else []
    return f"{run.dataset} ({', '.join(parts)})" if parts else run.dataset


def _changes(contrasts: Sequence[Contrast]) -> str:
    """The differences in words. One counts only if its interval leaves out 0."""
    sentences = []
    for name, (start, more, less) in _WAYS.items():

        def way(contrast: Contrast, name: str = name, ways: Sequence[str] = (more, less)) -> str:
            if contrast.differences[name].difference is None:
                return "not there in both runs"
            if (interval := contrast.differences[name].interval) is None:
                return "not tested, for lack of shared test rows,"
            return ways[0] if interval[0] > 0 else ways[1] if interval[1] < 0 else "not told apart"

        parts = [
            f"{words} on " + ", ".join(_change(each, name) for each in own)
            for words, own in sorted(grouped(contrasts, way).items(), key=lambda p: "not" in p[0])
        ]
        sentences.append(f"{start} {'; '.join(parts)}.")
    return " ".join(sentences)


def _change(contrast: Contrast, name: str) -> str:
    change = contrast.differences[name].difference
    return contrast.first.dataset + ("" if change is None else f" ({change:+z.2f})")


def _rho(value: object, p: object) -> str:
    return "undefined" if value is None else f"{value:+.2f} (p = {p:.2g})"
