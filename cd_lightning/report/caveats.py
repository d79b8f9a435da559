"""What a reader must know before quoting a result: its warnings, and the limits of its curve.

A report is made to be sent on. So a message keeps neither the author's folders nor its advice on
flags, which is of no use without the program.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import takewhile

from cd_lightning.config.checks import members
from cd_lightning.config.errors import Notice
from cd_lightning.runs.conclusion import conclusion
from cd_lightning.runs.record import RunRecord
from cd_lightning.runs.severity import Severity, gravest_first, kind_of

_FOLDERS = re.compile(r"""(?<![^\s"'(\[=`])(?:[A-Za-z]:)?[\\/](?:[^\s\\/]+[\\/])+""")
_ABSOLUTE_FOLDER = re.compile(r"(?:[A-Za-z]:)?[\\/].+[\\/]")
_SENTENCE_END = re.compile(r"(?<=\.) ")
_FLAG_OR_COMMAND = re.compile(r"--[a-z]|`")
_VERDICTS = {
    "inverted": "the probes rank these rows the wrong way round",
    "shifted": "the probes' threshold or scale is off for these rows",
}


@dataclass(frozen=True)
class Caveat:
    """A warning as a report gives it: a `label` of a few words, and a longer `message`."""

    severity: Severity
    label: str
    message: str
    code: str | None = None

    @property
    def is_grave(self) -> bool:
        """Whether it bears on the numbers."""
        return self.severity != Severity.HARMLESS


def from_warnings(notices: Iterable[Notice], llm: str, dataset: str) -> list[Caveat]:
    """The warnings about an LLM on a dataset, the gravest first."""
    caveats = []
    for notice in gravest_first(notices):
        sentences = _SENTENCE_END.split(without_folders(notice.message, (llm, dataset)))
        facts = takewhile(lambda sentence: not _FLAG_OR_COMMAND.search(sentence), sentences)
        caveats.append(Caveat(*kind_of(notice), " ".join(facts), notice.code))
    return caveats


def of_run(run: RunRecord) -> list[Caveat]:
    """A run's warnings, and whatever else limits what its concept depth shows."""
    caveats = []
    for caveat in from_warnings(run.warnings, run.llm, run.dataset):
        # Imbalance sways only the plain metric.
        is_harmless = caveat.code == "imbalanced" and run.metric != run.task.plain_metric
        caveats.append(replace(caveat, severity=Severity.HARMLESS) if is_harmless else caveat)
    caveats += [Caveat(Severity.SHOWS_LESS, *each) for each in _limits(run)]
    return sorted(caveats, key=lambda caveat: caveat.severity)


def _limits(run: RunRecord) -> Iterator[tuple[str, str]]:
    """The label and the message of each limit that the run's answer gives, and no warning does."""
    if not run.settings.statistics:
        yield "not tested against baselines", "The run was made with its statistics turned off."
        return
    depth = run.concept_depth
    verdict = run.verdict_type
    if verdict in _VERDICTS:
        yield _VERDICTS[verdict], conclusion(run)
    if depth is None:
        return
    if verdict == "hard":
        message = f"The peak is {run.headline.top:z.3f}, and chance is {run.metric_chance:z.3f}."
        yield "the peak is only a little above chance", message
    baselines = {"text": "a bag of words"}
    for kind in run.baseline_kinds:
        baselines[kind.name] = name = kind.in_caveat or kind.words
        if run.baselines[kind.name] is not None and run.beats[kind.name] is None:
            message = f"At no layer are the probes significantly better than {kind.words}."
            yield f"not significantly above {name}", message
    for key, name in baselines.items():
        if (beats := run.beats[key]) and beats.layer > depth.layer:
            yield (
                f"beats {name} only after the concept depth",
                f"The concept depth is layer {depth.layer}, but the probes are significantly above "
                f"this baseline only from layer {beats.layer}.",
            )


def without_folders(message: str, sources: Iterable[str] = ()) -> str:
    """A message in which each absolute path is cut down to its last part.

    `sources` are the run's LLM and dataset. Their folders are found even if they hold spaces.
    """
    paths = (path for source in sources for path in members(source))
    folders = [found[0] for path in paths if (found := _ABSOLUTE_FOLDER.match(path))]
    for folder in sorted(folders, key=len, reverse=True):
        message = message.replace(folder, "")
    return _FOLDERS.sub("", message)
