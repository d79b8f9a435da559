"""The plan of `trace`: that of `fit`, with every span to read and the twins to patch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from cd_lightning.config.errors import InputError
from cd_lightning.config.settings import DataSettings
from cd_lightning.data.examples import Example
from cd_lightning.data.split import Split
from cd_lightning.experiments.trace.choosing import ChosenRows, choose_pairs
from cd_lightning.experiments.trace.rows import (
    draft_trace,
    without_training,
)
from cd_lightning.experiments.trace.spans import RowCutter
from cd_lightning.llm.answers import answer_prefixes
from cd_lightning.llm.architecture import active_stream
from cd_lightning.llm.prompts import AnswerIds
from cd_lightning.llm.token_ids import TokenIds
from cd_lightning.runs.plan import Context, Plan
from cd_lightning.runs.planning import finished
from cd_lightning.store.keys import Key, SpanKey
from cd_lightning.store.span_states import SpanStates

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
        pairs: One for each of the `chosen` rows.
        has_probes: False without labels, or if recurring prompts leave no rows to test probes on.
    """

    spans: list[Span]
    pairs: list[TwinPair]
    chosen: ChosenRows
    has_probes: bool


def plan_trace(given: DataSettings, context: Context) -> TracePlan:
    """The plan of a trace. All ranks must call it together."""
    draft = context.group.on_each(lambda: draft_trace(given, context), in_turns=True)
    plan = finished(draft)
    return context.group.on_each(lambda: _with_twins_and_spans(plan))


def _with_twins_and_spans(plan: Plan) -> TracePlan:
    if active_stream(plan.extractor.llm.config) is not None:
        raise InputError(HIDDEN_STATE)
    rows = replace(plan.loaded, rows=[row for row in plan.loaded.rows if row.id in plan.prompts])
    answers = {row.id: _own_answers(plan, row) for row in rows.rows}
    cutter = RowCutter(plan, rows)
    chosen = choose_pairs(plan, rows, answers, cutter)
    patched = chosen.rows
    twins = chosen.twins
    by_row = {row.id: cutter.spans(row, twins.get(row.id)) for row in rows.rows}

    pairs = []
    for row in patched:
        twin = twins[row.id]
        theirs = cutter.spans(twin, row)
        tokens = tuple(map(_last_of_both, by_row[row.id], theirs))
        prompts = plan.prompts[row.id], plan.prompts[twin.id]
        own = answers[row.id]
        pairs.append(TwinPair(*prompts, own + answers[twin.id], tokens, len(own)))
    *others, last = range(len(cutter.names))
    kept = [*(at for at in others if _is_distinct(at, pairs)), last]
    pairs = [replace(pair, spans=tuple(pair.spans[at] for at in kept)) for pair in pairs]

    example = max(patched, key=lambda row: sum(min(2, len(span)) for span in by_row[row.id]))
    texts = cutter.texts(example, twins[example.id])
    spans = []
    for at in kept:
        at_end = [by_row[row.id][at].stop == len(plan.prompts[row.id]) for row in patched]
        having = frozenset(row.id for row in plan.split.test if by_row[row.id][at])
        spans.append(Span(cutter.names[at], *texts[at], 2 * sum(at_end) > len(at_end), having))

    has_probes = plan.splitter is not without_training
    read = {row.id: plan.prompts[row.id] for row in (rows.rows if has_probes else patched)}
    plan = replace(
        plan,
        source=SpanStates(plan.extractor, len(kept)),
        split=plan.split if has_probes else Split(patched, patched),
        prompts=read,
        keys={row: tuple(_key(ids, by_row[row][at]) for at in kept) for row, ids in read.items()},
        notices=plan.notices + chosen.notices,
        first_rows=plan.first_rows[:-1],  # The last says where `fit` would read.
    )
    return TracePlan(**vars(plan), spans=spans, pairs=pairs, chosen=chosen, has_probes=has_probes)


def _is_distinct(span: int, pairs: Sequence[TwinPair]) -> bool:
    """Whether a span has tokens, and is more than the last token, which is a span of its own.

    A field may have further tokens in a few rows. They count only if the twins differ in them.
    """
    tokens = [pair.spans[span] for pair in pairs]
    alone = sum(own == pair.spans[-1][0] for pair, (own, _) in zip(pairs, tokens, strict=True))
    differing = sum(
        [pair.ids[at] for at in own[:-1]] != [pair.twin_ids[at] for at in theirs[:-1]]
        for pair, (own, theirs) in zip(pairs, tokens, strict=True)
    )
    having = sum(bool(own) for own, _ in tokens)
    return having > 2 * alone or differing > len(pairs) / 10


def _own_answers(plan: Plan, row: Example) -> AnswerIds:
    """A row's answers, less any that begins with another, whose probability that one includes."""
    own = plan.tokenized[row.id].answer_ids[plan.extras["own_answers"][row.id]]
    return tuple(ids for ids in own if not any(ids[:end] in own for end in range(1, len(ids))))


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
