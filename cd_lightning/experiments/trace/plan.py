"""The plan of `trace`: that of `fit`, with every span to read and the twins to patch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np

from cd_lightning.config.errors import InputError, Notice
from cd_lightning.config.settings import DataSettings
from cd_lightning.config.wording import counted
from cd_lightning.data.catalogue import is_confidential
from cd_lightning.data.examples import Example
from cd_lightning.data.loading import LabelledRows
from cd_lightning.data.split import Split, unit_numbers
from cd_lightning.experiments.trace import TraceSettings
from cd_lightning.experiments.trace.record import Pairing
from cd_lightning.experiments.trace.route import FEW_UNITS
from cd_lightning.experiments.trace.rows import (
    TYING,
    by_source_row,
    draft_trace,
    effective_count,
    without_training,
)
from cd_lightning.experiments.trace.span_states import SpanStates
from cd_lightning.experiments.trace.spans import SpanCutter
from cd_lightning.experiments.trace.twins import TwinFinder, Twins
from cd_lightning.llm.answers import answer_prefixes
from cd_lightning.llm.architecture import active_stream
from cd_lightning.llm.prompts import AnswerIds
from cd_lightning.llm.token_ids import TokenIds
from cd_lightning.runs.plan import Context, Plan
from cd_lightning.runs.planning import finished
from cd_lightning.store.keys import Key, SpanKey

MOST_PAIRS = 100
FEWEST_PAIRS = 6  # With fewer, no effect can lie outside the band.
HIDDEN_STATE = (
    "This LLM carries more from layer to layer than one residual stream, so a patch would replace "
    "only a part of its state. Trace another --data.llm, or use `fit` with --data.answers."
)


@dataclass(frozen=True)
class TwinPair:
    """A row's prompt and its twin's: all that its patches are computed from.

    Attributes:
        answers: The row's own answers, of which there are `n_own`, and then the twin's.
        spans: For each span, the row's tokens that are patched, and the twin's that replace them.
    """

    ids: TokenIds
    twin_ids: TokenIds
    answers: AnswerIds
    spans: tuple[tuple[range, range], ...]
    n_own: int = 1

    @cached_property
    def continued(self) -> list[TokenIds]:
        """The row's prompt with each prefix of the answers, after which the LM head is read."""
        return [self.ids + prefix for prefix in answer_prefixes(self.answers)]


@dataclass(frozen=True)
class Span:
    """A span's name, with its text in an example prompt and in that one's twin.

    Attributes:
        ends_prompt: Whether it holds the last token in most rows.
        tested: The ids of the probes' test rows that have tokens in it.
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
        pairs: The rows that are patched, with those of one unit together.
        units: For each pair, the number of the set of rows that is resampled with it.
        twin_units: If twins lie in other units than their rows, the numbers of those.
        n_unequal: The pairs that were left out, since their spans differ in length.
        has_probes: False without labels, or if recurring prompts leave no rows to test probes on.
    """

    spans: list[Span]
    pairs: list[TwinPair]
    units: list[int]
    twin_units: list[int] | None
    pairing: Pairing
    n_unequal: int
    has_probes: bool


def plan_trace(given: DataSettings, context: Context) -> TracePlan:
    """The plan of a trace. All ranks must call it together."""
    draft = context.group.on_each(lambda: draft_trace(given, context), in_turns=True)
    if active_stream(draft.extractor.llm.config) is not None:
        raise InputError(HIDDEN_STATE)
    plan = finished(draft)
    return context.group.on_each(lambda: _with_twins_and_spans(plan))


def _with_twins_and_spans(plan: Plan) -> TracePlan:
    given = plan.given
    rows = replace(plan.loaded, rows=[row for row in plan.loaded.rows if row.id in plan.prompts])
    asks_for_split = given.split_column or given.test_size or given.asks_for_folds
    pool = plan.split.test if asks_for_split else rows.rows
    answers = {row.id: _own_answers(plan, row) for row in rows.rows}
    cutter = _RowCutter(plan, rows)
    twins, pairing = _twins(plan, rows, pool, answers, cutter)
    by_row = {row.id: cutter.spans(row, twins.get(row.id)) for row in rows.rows}

    with_twins = [row for row in pool if row.id in twins]
    of_twin = {row.id: cutter.spans(twins[row.id], row) for row in with_twins}
    unequal = [row for row in with_twins if _lengths(by_row[row.id]) != _lengths(of_twin[row.id])]
    n_unequal = len(_pairs_of(unequal, twins))
    left_out = {row.id for row in unequal if _leaves_out_unequal(plan)}
    patched = [row for row in with_twins if row.id not in left_out]
    n_pairs = len(_pairs_of(patched, twins))
    _check_enough(n_pairs, bool(left_out) or (pairing != "groups" and _leaves_out_unequal(plan)))
    if n_pairs > MOST_PAIRS and not asks_for_split:
        patched = _sample(patched, twins, plan.settings.seed)
    units, twin_units = _units(plan, rows.rows, patched, twins)
    patched.sort(key=lambda row: (units[row.id], row.id))

    # A span that is no more than the last token appears once, as that token's own span.
    *others, last = range(len(cutter.names))
    kept = [
        at
        for at in others
        if any(by_row[row.id][at] and by_row[row.id][at] != by_row[row.id][last] for row in patched)
    ]
    kept.append(last)
    pairs = []
    for row in patched:
        twin = twins[row.id]
        tokens = tuple(_last_of_both(by_row[row.id][at], of_twin[row.id][at]) for at in kept)
        prompts = plan.prompts[row.id], plan.prompts[twin.id]
        own = answers[row.id]
        pairs.append(TwinPair(*prompts, own + answers[twin.id], tokens, len(own)))
    example = max(patched, key=lambda row: sum(map(bool, by_row[row.id])))
    texts = cutter.texts(example, twins[example.id])
    spans = []
    for at in kept:
        at_end = [by_row[row.id][at].stop == len(plan.prompts[row.id]) for row in patched]
        having = frozenset(row.id for row in plan.split.test if by_row[row.id][at])
        spans.append(Span(cutter.names[at], *texts[at], 2 * sum(at_end) > len(at_end), having))

    has_probes = plan.splitter is not without_training
    if not has_probes:  # Then no other row's states are of use.
        prompts_by_id = {row.id: plan.prompts[row.id] for row in patched}
        plan = replace(plan, split=Split(patched, patched), prompts=prompts_by_id)
    keys = {
        row: tuple(_key(prompt, by_row[row][at]) for at in kept)
        for row, prompt in plan.prompts.items()
    }
    notices = _notices(plan, pairing, len(pool) - len(with_twins), n_unequal, has_probes)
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
        units=[units[row.id] for row in patched],
        twin_units=[twin_units[row.id] for row in patched] if twin_units else None,
        pairing=pairing,
        n_unequal=n_unequal if left_out else 0,
        has_probes=has_probes,
    )


class _RowCutter:
    """Cuts the prompts of a plan's rows into spans."""

    def __init__(self, plan: Plan, rows: LabelledRows) -> None:
        llm = plan.extractor.llm
        self._plan = plan
        is_blank = cache(lambda token: not llm.tokenizer.decode([token]).strip())
        self._cutter = SpanCutter(rows.template, rows.settings.chat_template, is_blank)
        self.names = self._cutter.names
        answers = [plan.tokenized[row.id].answers for row in rows.rows]
        slots = llm.slot_tokens(rows.template, rows.texts(), answers)
        self._slots = {row.id: own for row, own in zip(rows.rows, slots, strict=True)}

    def spans(self, row: Example, twin: Example | None) -> list[range]:
        prompts = self._plan.prompts
        twin_ids = prompts[twin.id] if twin else None
        return self._cutter.spans(prompts[row.id], self._slots[row.id], twin_ids)

    def texts(self, row: Example, twin: Example) -> list[tuple[str, str]]:
        """Each span's text in a row and in its twin. Empty if the dataset's text is not to show."""
        if is_confidential(self._plan.given.dataset):
            return [("", "")] * len(self.names)
        return list(zip(self._texts(row, twin), self._texts(twin, row), strict=True))

    def _texts(self, row: Example, twin: Example) -> list[str]:
        decode = self._plan.extractor.llm.tokenizer.decode
        prompt = self._plan.prompts[row.id]
        return [decode(prompt[span.start : span.stop]) for span in self.spans(row, twin)]


def _own_answers(plan: Plan, row: Example) -> AnswerIds:
    """A row's answers, less any that begins with another, whose probability that one includes."""
    own = plan.tokenized[row.id].answer_ids[plan.extras["own_answers"][row.id]]
    return tuple(ids for ids in own if not any(ids[:end] in own for end in range(1, len(ids))))


def _leaves_out_unequal(plan: Plan) -> bool:
    assert isinstance(plan.settings, TraceSettings)
    return plan.settings.unequal_spans == "leave_out"


def _lengths(spans: Sequence[range]) -> tuple[int, ...]:
    return tuple(map(len, spans))


def _twins(
    plan: Plan,
    rows: LabelledRows,
    pool: Sequence[Example],
    answers: dict[int, AnswerIds],
    cutter: _RowCutter,
) -> tuple[Twins, Pairing]:
    """The twins of all rows, and how they were found. Those outside the `pool` only place spans."""
    labels = {row.id: row.label if rows.classes else row.id for row in rows.rows}
    finder = TwinFinder(plan.prompts, answers, labels)
    if rows.classes:
        twins = finder.in_groups(by_source_row(rows))
        if any(row.id in twins for row in pool):
            return twins, "groups"
    tested = {row.id for row in plan.split.test}  # No test row may place a training row's spans.
    kinds = {}
    for row in rows.rows:
        lengths = _lengths(cutter.spans(row, None)) if _leaves_out_unequal(plan) else None
        kinds[row.id] = (row.id in tested, lengths, None if rows.classes else row.group)
    twins = finder.paired_off(rows.rows, kinds, plan.settings.seed)
    return twins, "labels" if rows.classes else "answers"


def _pairs_of(rows: Sequence[Example], twins: Twins) -> list[frozenset[int]]:
    """The distinct pairs that some rows form with their twins, by their ids."""
    return list(dict.fromkeys(frozenset((row.id, twins[row.id].id)) for row in rows))


def _check_enough(n_pairs: int, needs_equal_spans: bool) -> None:
    if needs_equal_spans and n_pairs < FEWEST_PAIRS:
        raise InputError(
            f"A trace needs {FEWEST_PAIRS} pairs of twins with different answers and the same "
            f"number of tokens in each span, and these rows have {n_pairs}. Add rows, or pass "
            "--data.unequal_spans last to patch as many last tokens as both twins have."
        )
    if not n_pairs:
        raise InputError(
            "No row has a twin: a row with another label, another prompt and another answer. "
            "Check --data.answers, or add rows."
        )


def _sample(rows: Sequence[Example], twins: Twins, seed: int) -> list[Example]:
    """The rows of `MOST_PAIRS` pairs that are drawn by the seed."""
    pairs = _pairs_of(rows, twins)
    chosen = {pairs[at] for at in np.random.RandomState(seed).permutation(len(pairs))[:MOST_PAIRS]}
    return [row for row in rows if frozenset((row.id, twins[row.id].id)) in chosen]


def _units(
    plan: Plan, rows: Sequence[Example], patched: Sequence[Example], twins: Twins
) -> tuple[dict[int, int], dict[int, int] | None]:
    """By id, the unit of each patched row, and that of its twin if the two are resampled apart.

    A pair joins the units of its rows into one, unless that would leave too few of them.
    """
    from scipy.cluster.hierarchy import DisjointSet  # Slow to import.

    if plan.extras["are_tied"]:  # Then a unit is a prompt.
        rows = [replace(row, group=None) for row in rows]
    units = unit_numbers(rows, plan.prompts)
    twin_units = {row.id: units[twins[row.id].id] for row in patched}
    joined = DisjointSet([*(units[row.id] for row in patched), *twin_units.values()])
    for row, unit in twin_units.items():
        joined.merge(units[row], unit)
    together = {row.id: joined[units[row.id]] for row in patched}
    count = effective_count(list(together.values()))
    if count < FEW_UNITS and TYING * joined.n_subsets < len(joined):
        return units, twin_units
    return together, None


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


def _notices(
    plan: Plan, pairing: Pairing, without_twin: int, n_unequal: int, has_probes: bool
) -> list[Notice]:
    notices = []
    if pairing == "labels":
        message = (
            "No group holds rows of two labels, so each row was paired with a near one of another "
            "label. The effects then take in all else that differs between the two. Name the "
            "column that twins share as --data.group_column."
        )
        notices.append(Notice("twins_drawn", message))
    if without_twin:
        twin = "a row of the same group with another label, prompt and answer"
        if pairing != "groups":
            twin = "a near prompt with another answer, and spans that match its own"
        message = f"The effects leave out {counted(without_twin, 'row')} without a twin: {twin}."
        notices.append(Notice("rows_without_twin", message))
    unequal = f"{counted(n_unequal, 'pair')} whose spans differ in their number of tokens"
    if n_unequal and _leaves_out_unequal(plan):
        message = f"The effects leave out {unequal}, since no patch could replace a whole span."
        notices.append(Notice("unequal_spans", message))
    elif n_unequal:
        message = (
            f"In {unequal}, a patch replaces only a span's last tokens. Its effect is then too "
            "small in the first layers, and may seem to rise with depth."
        )
        notices.append(Notice("spans_cut", message))
    if plan.extras["are_tied"]:
        message = "The same prompts recur in many twins, so the intervals resample the prompts."
        if not has_probes:
            message += (
                " There are no probes, since they would be tested on prompts that they were "
                "trained on. For probes, pass a --data.split_column that keeps each prompt on one "
                "side."
            )
        notices.append(Notice("prompts_recur", message))
    return notices
