"""The words by which figures and tables say what differs between the runs that they show."""

from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter

from cd_lightning.config.wording import capitalized, listed
from cd_lightning.reporting.study.records import Run, by_dataset, grouped

MOST_NAMED = 6


def score_words(runs: Iterable[Run]) -> str:
    """What the runs' curves measure, such as "accuracy". It is "score" if they differ in that."""
    words = {run.score_words for run in runs}
    return words.pop() if len(words) == 1 else "score"


def score_name(runs: Iterable[Run]) -> str:
    return capitalized(score_words(runs))


def footnote(runs: Sequence[Run], name_of: Callable[[Run], str] = attrgetter("model")) -> str:
    """What a figure must say of its runs, beyond their names and their datasets' headings."""
    notes = [_metrics_note(runs), _settings_note(runs, name_of), _labels_note(runs)]
    return " ".join(filter(None, notes))


def _labels_note(runs: Sequence[Run]) -> str:
    answered = by_dataset(run for run in runs if run.is_on_own_answers)
    datasets = [name for name, own in answered.items() if len({run.model for run in own}) > 1]
    if not datasets:
        return ""
    return f"On {_first_few(datasets)}, each model's labels are the grades of its own answers."


def _metrics_note(runs: Sequence[Run]) -> str:
    """Says which score each run has, if they differ in that."""
    by_words = grouped(runs, lambda run: run.score_words)
    commonest = max(by_words, key=lambda words: len(by_words[words]))
    datasets = by_dataset(runs)
    others = []
    for words, own in by_words.items():
        if words == commonest:
            continue
        subjects = []
        for dataset, of_dataset in by_dataset(own).items():
            is_whole = len(of_dataset) == len(datasets[dataset])
            subjects += [dataset] if is_whole else [run.title for run in of_dataset]
        others.append(f"{words} for {_first_few(subjects)}")
    return f"The score is {commonest}, but {'; '.join(others)}." if others else ""


def _settings_note(runs: Sequence[Run], name_of: Callable[[Run], str]) -> str:
    """Says which runs have settings that neither `name_of` nor their dataset's heading gives."""
    having: dict[str, list[Run]] = {}
    for run in runs:
        for departure in run.departures_beyond(name_of(run)):
            having.setdefault(departure, []).append(run)
    counts = {name: len(own) for name, own in grouped(runs, name_of).items()}
    sentences = []
    for departure, own in having.items():
        subjects = []
        for name, named in grouped(own, name_of).items():
            if len(named) == counts[name]:
                subjects.append(name)
            else:
                subjects += dict.fromkeys(f"{name} on {run.dataset}" for run in named)
        who = "all runs" if len(own) == len(runs) else _first_few(subjects)
        sentences.append(f"{capitalized(departure)}: {who}.")
    return " ".join(sentences)


def _first_few(names: Sequence[str]) -> str:
    return listed(names, MOST_NAMED, show=str)  # Whole, since a cut could make two alike.
