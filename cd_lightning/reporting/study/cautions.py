"""The warnings of a study's runs and anchors, sorted by how unsafe they make a number."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from cd_lightning.config.errors import Notice
from cd_lightning.reporting.gravity import Gravity, gravest_first, gravity_of, rank_of
from cd_lightning.reporting.study.paths import without_folders
from cd_lightning.reporting.study.records import Run, Study, grouped

TITLES = {
    Gravity.MAY_BE_WRONG: "The numbers may be wrong",
    Gravity.SHOWS_LESS: "The numbers show less than they seem to",
    Gravity.HARMLESS: "The numbers are not affected",
}
MARKS = {Gravity.MAY_BE_WRONG: "!", Gravity.SHOWS_LESS: "?"}


@dataclass(frozen=True)
class Caution:
    """Warnings of one gravity, and all that have just these. `runs` leaves out anchors."""

    gravity: Gravity
    messages: Sequence[str]
    subjects: list[str] = field(default_factory=list)
    runs: list[Run] = field(default_factory=list)


def cautions(study: Study) -> list[Caution]:
    """All warnings, the gravest first."""
    found: dict[tuple[int, tuple[str, ...]], Caution] = {}
    for subject, notices, sources, run in _warned(study):
        for gravity, own in grouped(notices, gravity_of).items():
            said = tuple(messages(own, sources))
            caution = found.setdefault((min(map(rank_of, own)), said), Caution(gravity, said))
            caution.subjects.append(subject)
            if run is not None:
                caution.runs.append(run)
    return [found[key] for key in sorted(found, key=lambda key: key[0])]


def _warned(study: Study) -> Iterator[tuple[str, list[Notice], Sequence[str], Run | None]]:
    """Each run's or anchor's title, its warnings, the names of its LLM and dataset, and the run."""
    for run in study.runs:
        if run.result:
            yield run.title, run.result.warnings, (run.result.llm, run.result.dataset), run
    for each in study.anchors:
        title = f"{each.model} as an anchor on {each.dataset}"
        yield title, each.anchor.warnings, (each.anchor.llm, each.anchor.source.dataset), None


def gravest_code(run: Run) -> str | None:
    """The code of a run's gravest warning, unless none bears on its numbers."""
    notices = gravest_first(run.result.warnings if run.result else [])
    return notices[0].code if notices and gravity_of(notices[0]) in MARKS else None


def messages(notices: Sequence[Notice], sources: Sequence[str]) -> list[str]:
    """The warnings as a report gives them. `sources` are the names of the LLM and the dataset."""
    return [without_folders(each.message, sources) for each in gravest_first(notices)]
