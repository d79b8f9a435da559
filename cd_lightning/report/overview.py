"""The overview: each run's concept depth by model and dataset, and what each dataset probes."""

from dataclasses import dataclass

from cd_lightning.config.settings import PAPERS_SITE
from cd_lightning.config.wording import listed, shown
from cd_lightning.data.catalogue import CATALOGUE
from cd_lightning.data.template import PLAIN
from cd_lightning.data.writers import Cell
from cd_lightning.report.figures import scores_note
from cd_lightning.report.study import (
    Named,
    Run,
    Study,
    by_dataset,
    caveats_of,
    grouped,
    score_words,
)
from cd_lightning.report.tables import DEFINITION, Table
from cd_lightning.runs.methods import tokens_in_words
from cd_lightning.runs.terminal import split_sizes

MOST_TARGETS = 4
_SITES = {"residual": "the residual stream", PAPERS_SITE: "the MLP block's input"}
TEMPLATE_LETTERS = 70  # Of a long template, so many are shown from each end.


@dataclass(frozen=True)
class Entry:
    """A run in the overview. `row` is the name under which it stands in `Study.rows`."""

    run: Run
    row: str

    @property
    def headline(self) -> str:
        if point := self.run.concept_depth:
            return f"layer {point.layer} of {self.run.n_layers}"
        # Other runs may lack it only since their test rows' scores are not there.
        has_failed = self.run.verdict in ("hard", "undecided", "inverted", "shifted")
        return "not significantly above chance" if has_failed else "no concept depth"

    @property
    def interval(self) -> str:
        point = self.run.concept_depth
        return "({} to {})".format(*point.interval) if point and point.interval else ""

    @property
    def remarks(self) -> list[str]:
        """The lines beneath the concept depth: the scores, and what the experiments have found."""
        run = self.run
        point = run.concept_depth
        peak = score_text(run.curve.top)
        remarks = [f"peak {run.score_words} {peak}"]
        if point:
            remarks = [f"{run.score_words} {score_text(point.score)} there", f"peak {peak}"]
            for own in run.by_target(MOST_TARGETS):
                remarks.append(f"{own.target} {score_text(own.curve.values[point.layer])} there")
            if len(run.targets) > MOST_TARGETS:
                remarks.append("more targets under Downloads")
        remarks += [part.remark(result) for part, result in run.parts]
        remarks.append(", ".join(run.differences_from(self.row)))
        return [each for each in remarks if each]

    @property
    def line(self) -> str:
        """The entry as the terminal shows it."""
        run = self.run
        depth = f"{self.headline} {self.interval}".strip()
        name = f"{self.row} on {run.heading}"
        return f"{name}: {', '.join([depth, *self.remarks])}. {run.caveats_in_words}".strip()

    @property
    def brief(self) -> str:
        """The entry as a cell of a paper's table."""
        run = self.run
        depth = "none" if run.result else "n/a"
        if point := run.concept_depth:
            depth = str(point.layer)
            depth += " ({}-{})".format(*point.interval) if point.interval else ""
        peak = score_text(run.curve.top) + (f" [{', '.join(run.caveats)}]" if run.caveats else "")
        return "; ".join([depth, peak, *run.differences_from(self.row)])


def score_text(value: float | None) -> str:
    return "undefined" if value is None else f"{value:z.3f}"


@dataclass(frozen=True)
class Overview:
    """Models by datasets. Whichever of the two are fewer go across, so that the table is narrow."""

    header: list[str]
    rows: dict[str, list[Entry | None]]

    @classmethod
    def of(cls, study: Study, with_layers: bool = False) -> "Overview":
        datasets = by_dataset(study.runs)
        headings = [runs[0].heading for runs in datasets.values()]
        rows: dict[str, list[Entry | None]] = {}
        for name, runs in study.rows.items():
            entries = {run.dataset: Entry(run, name) for run in runs}
            counts = " or ".join(map(str, sorted({run.n_layers for run in runs})))
            title = f"{name}; {counts} layers" if with_layers else name
            rows[title] = list(map(entries.get, datasets))
        if len(headings) <= len(rows):
            return cls(["probed model", *headings], rows)
        turned = map(list, zip(*rows.values(), strict=True))
        return cls(["dataset", *rows], dict(zip(headings, turned, strict=True)))


def overview_table(study: Study) -> Table:
    overview = Overview.of(study, with_layers=True)
    rows: list[list[Cell]] = [
        [name, *(entry.brief if entry else None for entry in entries)]
        for name, entries in overview.rows.items()
    ]
    caption = (
        f"Concept depth with its 95% interval, and then peak {score_words(study.runs)}. The "
        f"concept depth is {DEFINITION}. There is none if no layer is significantly above chance. "
    )
    caption += scores_note(study.runs)
    return Table("overview", caption.strip(), overview.header, rows, 1, caveats_of(study.runs))


def what_was_probed(study: Study) -> dict[str, list[str]]:
    """By dataset, a line on its runs' labels, prompt, tokens and site. More if they differ."""
    lines = {}
    for runs in by_dataset(run for run in study.runs if run.result).values():
        alike = grouped(runs, lambda run: (*labels_and_prompt(run), *_states_and_rows(run)))
        usual, *others = alike
        lines[runs[0].heading] = own = [" ".join(usual)]
        for sentences in others:
            names = listed((f'"{run.name}"' for run in alike[sentences]), show=str)
            differing = (each for each in sentences if each not in usual)
            own.append(f"Different in {names}: {' '.join(differing)}")
    return lines


def labels_and_prompt(named: Named) -> list[str]:
    """Sentences on what a run's or a trace's labels are, and what its prompts look like."""
    settings = named.result.settings
    sentences = []
    if named.own_labels:
        sentences.append(f"Labels: {named.own_labels.words}.")
    elif settings.classes:
        names = listed(settings.classes, show=lambda name: f'"{shown(name)}"')
        column = "" if settings.dataset in CATALOGUE else f' in "{named.source.label_column}"'
        sentences.append(f"Labels{column}: {names}.")
    elif settings.label_columns:
        sentences.append(f"Labels: the values of {listed(settings.label_columns)}.")
    if named.result.provenance.fingerprints.tokenizer:
        template = str(settings.template)
        if len(template) > 3 * TEMPLATE_LETTERS:
            start = template[:TEMPLATE_LETTERS].rsplit(" ", 1)[0]
            end = template[-TEMPLATE_LETTERS:].split(" ", 1)[-1]
            template = f"{start} […] {end}"
        prompt = "the text alone" if template == PLAIN else f'"{shown(template, len(template))}"'
        chat = ", in the model's chat template" if settings.chat_template else ""
        sentences.append(f"Prompt: {prompt}{chat}.")
    return sentences


def _states_and_rows(run: Run) -> list[str]:
    assert run.result is not None
    settings = run.result.settings
    site = _SITES.get(settings.site, f'the output of the module "{settings.site}"')
    states = f"Probed: {site}, at {tokens_in_words(settings)}."
    if not run.result.provenance.fingerprints.tokenizer:
        states = "Probed: hidden states that were computed elsewhere."
    return [states, f"Data: {split_sizes(run.result)}."]
