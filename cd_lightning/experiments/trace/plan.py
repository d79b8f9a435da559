"""The plan of `trace`: that of `fit`, with every span to read and every test row's twin."""

from dataclasses import dataclass, replace

from cd_lightning.config.errors import InputError, Notice
from cd_lightning.config.settings import PAPERS_TEST_SIZE, DataSettings
from cd_lightning.config.wording import counted
from cd_lightning.data.catalogue import CATALOGUE, is_confidential
from cd_lightning.data.clean_corrupted import SIDES
from cd_lightning.data.examples import Example
from cd_lightning.data.loading import LabelledRows
from cd_lightning.data.split import USUAL_FOLDS, fold_numbers, linked_rows, unit_numbers
from cd_lightning.experiments.trace.route import FEW_UNITS
from cd_lightning.experiments.trace.span_states import SpanStates
from cd_lightning.experiments.trace.spans import SpanCutter
from cd_lightning.experiments.trace.twins import (
    TwinFinder,
    are_tied_together,
    by_source_row,
    distinct_groups,
    has_clean_split,
    recurring_notice,
    without_training,
)
from cd_lightning.llm.token_ids import TokenIds
from cd_lightning.runs.plan import Context, DraftPlan, Plan
from cd_lightning.runs.planning import check_splittable, drafted, finished, rows_to_fit, split_rows
from cd_lightning.store.keys import Key, SpanKey

UNITS_PER_DRAWN_TWIN = 3  # So many draws it takes on average to meet both of two even labels.


@dataclass(frozen=True)
class TwinPair:
    """A row's prompt and its twin's: all that its patches are computed from.

    Attributes:
        answers: The row's own answer, and then the twin's.
        spans: For each span, the row's tokens that are patched, and the twin's that replace them.
    """

    ids: TokenIds
    twin_ids: TokenIds
    answers: tuple[TokenIds, TokenIds]
    spans: tuple[tuple[range, range], ...]


@dataclass(frozen=True)
class Span:
    """A span's name, with its text in an example prompt and in that one's twin.

    Attributes:
        ends_prompt: Whether it holds the last token in most rows.
        tested: The ids of the test rows that have tokens in it.
    """

    name: str
    text: str
    twin_text: str
    ends_prompt: bool
    tested: frozenset[int]


@dataclass(frozen=True, kw_only=True)
class TracePlan(Plan):
    """A plan whose probes' layers are all layers of the first span, then of the second, and so on.

    Attributes:
        pairs: The test rows that have a twin, with those of one unit together.
        units: For each pair, the number of the set of rows that is resampled with it.
        twins_are_drawn: Whether twins were drawn at random, for lack of groups with two labels.
        has_probes: False if recurring prompts leave no rows to test probes on.
    """

    spans: list[Span]
    pairs: list[TwinPair]
    units: list[int]
    twins_are_drawn: bool
    has_probes: bool


def plan_trace(given: DataSettings, context: Context) -> TracePlan:
    """The plan of a trace. All ranks must call it together."""
    draft = context.group.on_each(lambda: _draft(given, context), in_turns=True)
    plan = finished(draft)
    return context.group.on_each(lambda: _with_twins_and_spans(plan))


def _draft(given: DataSettings, context: Context) -> DraftPlan:
    rows = rows_to_fit(given, context.in_memory, whole_groups=True)  # Twins share a group.
    if rows.rows[0].word is not None:
        raise InputError("A trace needs a label for each prompt. Use `fit` for labels of words.")
    if not given.answers:
        rows = _with_own_answers(rows)
        given = replace(given, answers="auto")
    are_tied = are_tied_together(rows)
    splitter = without_training
    if not are_tied or has_clean_split(rows):
        rows = _in_folds_if_few(rows)
        check_splittable(rows)
        splitter = split_rows
    return replace(drafted(given, rows, context), splitter=splitter, extras={"are_tied": are_tied})


def _with_twins_and_spans(plan: Plan) -> TracePlan:
    has_probes = plan.splitter is not without_training
    rows = replace(plan.loaded, rows=[row for row in plan.loaded.rows if row.id in plan.prompts])
    own_answers = {row.id: plan.tokenized[row.id].answer_ids[row.label] for row in rows.rows}
    grouped = by_source_row(rows)
    twins, units, are_drawn = _twins(plan, grouped, TwinFinder(plan.prompts, own_answers))
    notices = _twin_notices(sum(row.id not in twins for row in plan.split.test), are_drawn)
    if plan.extras["are_tied"] and not are_drawn:
        units = distinct_groups(grouped)
        notices.append(recurring_notice(has_probes))
    tested = [row for row in plan.split.test if row.id in twins]
    tested.sort(key=lambda row: (units[row.id], row.id))
    cutter = _RowCutter(plan, rows)
    by_row = {row.id: cutter.spans(row, twins.get(row.id, row)) for row in rows.rows}
    kept = [at for at in range(len(cutter.names)) if any(by_row[row.id][at] for row in tested)]
    pairs = []
    for row in tested:
        twin = twins[row.id]
        theirs = cutter.spans(twin, row)
        patched = tuple(_last_of_both(by_row[row.id][at], theirs[at]) for at in kept)
        answers = (own_answers[row.id], own_answers[twin.id])
        pairs.append(TwinPair(plan.prompts[row.id], plan.prompts[twin.id], answers, patched))
    example = max(tested, key=lambda row: sum(map(bool, by_row[row.id])))
    texts = cutter.texts(example, twins[example.id])
    spans = []
    for at in kept:
        at_end = [by_row[row.id][at].stop == len(plan.prompts[row.id]) for row in tested]
        having = frozenset(row.id for row in plan.split.test if by_row[row.id][at])
        spans.append(Span(cutter.names[at], *texts[at], 2 * sum(at_end) > len(at_end), having))
    keys = {
        row: tuple(_key(prompt, by_row[row][at]) for at in kept)
        for row, prompt in plan.prompts.items()
    }
    plan = replace(
        plan,
        source=SpanStates(plan.extractor, len(kept)),
        keys=keys,
        notices=plan.notices + notices,
        first_rows=plan.first_rows[:-1],  # The last says where `fit` would read.
    )
    return TracePlan(
        **vars(plan),
        spans=spans,
        pairs=pairs,
        units=[units[row.id] for row in tested],
        twins_are_drawn=are_drawn,
        has_probes=has_probes,
    )


class _RowCutter:
    """Cuts the prompts of a plan's rows into spans."""

    def __init__(self, plan: Plan, rows: LabelledRows) -> None:
        self._plan = plan
        self._cutter = SpanCutter(rows.template, rows.settings.chat_template)
        self.names = self._cutter.names
        answers = [plan.tokenized[row.id].answers for row in rows.rows]
        slots = plan.extractor.llm.slot_tokens(rows.template, rows.texts(), answers)
        self._slots = {row.id: own for row, own in zip(rows.rows, slots, strict=True)}

    def spans(self, row: Example, twin: Example) -> list[range]:
        prompts = self._plan.prompts
        return self._cutter.spans(prompts[row.id], self._slots[row.id], prompts[twin.id])

    def texts(self, row: Example, twin: Example) -> list[tuple[str, str]]:
        """Each span's text in a row and in its twin. Empty if the dataset's text is not to show."""
        if is_confidential(self._plan.given.dataset):
            return [("", "")] * len(self.names)
        return list(zip(self._texts(row, twin), self._texts(twin, row), strict=True))

    def _texts(self, row: Example, twin: Example) -> list[str]:
        decode = self._plan.extractor.llm.tokenizer.decode
        prompt = self._plan.prompts[row.id]
        return [decode(prompt[span.start : span.stop]) for span in self.spans(row, twin)]


def _with_own_answers(rows: LabelledRows) -> LabelledRows:
    if rows.row_log.table.answers:
        return replace(rows, settings=replace(rows.settings, answers="auto"))
    cure = """such as '{singular: " is", plural: " are"}'"""
    if rows.settings.dataset in CATALOGUE:
        cure = "or auto for the dataset's own"
    elif set(rows.classes) == set(SIDES):
        cure = "or add the columns clean_answer and corrupted_answer"
    raise InputError(
        "A trace measures how patches move the LLM's answer, so it needs one for each label. Pass "
        f"--data.answers, {cure}. Without answers, `fit` with --data.span shows where the labels "
        "can be read."
    )


def _in_folds_if_few(rows: LabelledRows) -> LabelledRows:
    """Settles `--data.folds auto`: folds, which patch every row, if one split has too few twins."""
    if not rows.settings.leaves_folds_open:
        return rows
    settings = replace(rows.settings, folds=None)
    rows = replace(rows, settings=settings)
    texts = {row.id: row.texts for row in rows.rows}
    units = linked_rows(rows.rows, texts)
    with_twins = sum(len({row.label for row in unit}) > 1 for unit in units)
    if (with_twins or len(units) / UNITS_PER_DRAWN_TWIN) * PAPERS_TEST_SIZE >= FEW_UNITS:
        return rows
    folds = min(USUAL_FOLDS, len(units))
    try:
        fold_numbers(rows.rows, folds, settings.seed, texts, "")
    except InputError:  # Then the split's own error says what is lacking.
        return rows
    rows.row_log.notes.append(f"The rows are few, so all are tested and patched, in {folds} folds.")
    return replace(rows, settings=replace(settings, folds=folds))


def _twins(
    plan: Plan, rows: list[Example], finder: TwinFinder
) -> tuple[dict[int, Example], dict[int, int], bool]:
    """By id the twins, and the test rows' units; and whether the test rows' twins were drawn.

    A training row's twin only places its spans, and is a training row too.
    """
    split = plan.split
    seed = plan.settings.seed
    training = {row.id for row in split.train}
    twins = finder.drawn(split.train, seed)[0]
    twins |= finder.in_groups(split.train, [row for row in rows if row.id in training])
    for row in split.test:
        twins.pop(row.id, None)
    found = finder.in_groups(split.test, rows)
    units = unit_numbers(split.test, plan.prompts)
    are_drawn = not found
    if are_drawn:
        found, units = finder.drawn(split.test, seed)
    if not found:
        raise InputError(
            "No test row has a twin: a row with another label, another prompt and another answer. "
            "Check --data.answers, and add rows or raise --data.test_size."
        )
    return twins | found, units, are_drawn


def _last_of_both(own: range, theirs: range) -> tuple[range, range]:
    """Aligns two spans at their ends, and cuts the longer one."""
    count = min(len(own), len(theirs))
    return own[len(own) - count :], theirs[len(theirs) - count :]


def _key(prompt: TokenIds, span: range) -> Key | None:
    """Where a span is read: at its last token, or if it has none, at the token before it."""
    stop = max(span.start, span.stop)  # An empty span may start after it stops.
    if stop == len(prompt):
        return prompt
    return SpanKey(prompt, stop - 1, stop) if stop else None


def _twin_notices(without_twin: int, are_drawn: bool) -> list[Notice]:
    notices = []
    if are_drawn:
        message = (
            "No group holds rows of two labels, so twins were drawn at random. The effects then "
            "take in all else that differs between two prompts. Name the column that twins share "
            "as --data.group_column."
        )
        notices.append(Notice("twins_drawn", message))
    if without_twin:
        message = (
            f"The effects leave out {counted(without_twin, 'test row')} without a twin: a row of "
            "the same group with another label, prompt and answer."
        )
        notices.append(Notice("rows_without_twin", message))
    return notices
