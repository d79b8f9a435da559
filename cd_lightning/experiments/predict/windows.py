"""Scores a long row by its highest window: the consecutive tokens with the highest mean score.

The mean of all its tokens would dilute a short passage until the probe no longer sees it.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from cd_lightning.config import checks
from cd_lightning.config.errors import InputError, Notice
from cd_lightning.config.wording import counted
from cd_lightning.data.examples import Example
from cd_lightning.experiments.predict.tokens import token_scores, whole_prompts
from cd_lightning.llm.drafts import SPAN_MISSING
from cd_lightning.llm.whole_prompts import WholePrompt
from cd_lightning.probes.stack import ProbeStack
from cd_lightning.runs.checkpoints import CheckpointInfo, RowLength
from cd_lightning.runs.plan import DraftPlan, Plan
from cd_lightning.runs.trained import SCAN, WINDOW
from cd_lightning.stats.arrays import Array

FAR_LONGER = 2  # A row is too long if it is over this many times as long as any training row.
HOW_TO_SCAN = "`fit` a linear probe of two labels with --data.pooling mean"


class Window(NamedTuple):
    logit: float
    tokens: range


@dataclass
class WindowScan:
    """The rows of `predict` that are scored by windows of `size` tokens.

    Attributes:
        keeps_all_layers: Whether the same pass is to cache every layer's scores, as for a page.
        highest: By row id, once the rows have been scored.
    """

    rows: dict[int, WholePrompt]
    size: int
    keeps_all_layers: bool = False
    highest: dict[int, Window] = field(default_factory=dict)
    notices: list[Notice] = field(default_factory=list)

    def logits(self, plan: Plan, stack: ProbeStack, layer: int) -> dict[int, float]:
        layers = range(len(stack.centre)) if self.keeps_all_layers else range(layer, layer + 1)
        found = token_scores(plan, self.rows, stack, layers)
        self.notices = found.notices
        for row, prompt in self.rows.items():
            scores = found.of_rows[row][layers.index(layer)]
            self.highest[row] = highest_window(scores, prompt.spans, self.size)
        return {row: window.logit for row, window in self.highest.items()}


def scan_of(plan: Plan) -> WindowScan:
    """The plan's scan, which has no rows if none is scored by windows."""
    scan: WindowScan = plan.extras.get(SCAN, WindowScan({}, 0))
    return scan


def highest_window(scores: Array, spans: Sequence[range], size: int) -> Window:
    """The highest window inside any one span. A shorter span is one window. scores: [tokens]."""
    windows = []
    for span in spans:
        length = min(size, len(span))
        sums = np.cumsum(np.append(0, scores[span.start : span.stop]), dtype=float)
        means = (sums[length:] - sums[:-length]) / length
        start = int(means.argmax())
        windows.append(Window(float(means[start]), span[start : start + length]))
    return max(windows, key=lambda window: window.logit)


def some_rows(draft: DraftPlan, ids: Collection[int]) -> str:
    """Some rows in a message, as in "3 rows, such as line 2"."""
    return f"{counted(len(ids), 'row')}, such as {draft.loaded.row_log.table.place(min(ids))}"


def checked_window(trained: CheckpointInfo, window: int | None) -> int | None:
    if window is None:
        return None
    if not trained.is_mean_of_tokens:
        raise InputError(
            "--window needs a probe whose logit is the mean of its tokens' logits. Leave it out, "
            f"or {HOW_TO_SCAN}."
        )
    size: int = checks.positive(int, "tokens")("--window", window)
    return size


def far_longer(draft: DraftPlan, rows: Iterable[Example], longest: RowLength | None) -> set[int]:
    """The ids of the rows that are far longer than `longest`.

    The prompt's tokens alone would not do: a long template or a cut hides the length of a row's own
    text, and a system prompt or another field hides that of the span.
    """
    if longest is None:
        return set()
    lengths = {row.id: draft.length(row) for row in rows}
    return {
        row
        for row, own in lengths.items()
        if own.tokens > FAR_LONGER * longest.tokens
        or own.characters > FAR_LONGER * longest.characters
        or own.averaged > FAR_LONGER * longest.averaged > 0
    }


def with_scan(draft: DraftPlan) -> DraftPlan:
    """The draft of `predict`, with a scan of the rows that the probe cannot take as they are."""
    trained = draft.trained
    if trained is None or WINDOW not in draft.extras:
        return draft
    typed = checked_window(trained, draft.extras[WINDOW])
    if not trained.is_mean_of_tokens:
        return draft
    rows = draft.loaded.rows
    too_long = far_longer(draft, rows, trained.longest).union(draft.cut_off)
    chosen = [row for row in rows if typed or row.id in too_long]
    if not chosen:
        return draft
    size = typed or trained.median_span
    if size is None:
        raise InputError(
            f"Windows of tokens are to score {some_rows(draft, too_long)}, which the probe cannot "
            "take whole. But a run from before 0.4.0 has not kept how long its spans were. Pass "
            "their usual number of tokens as --window, or run `fit` again."
        )
    prompts = whole_prompts(draft, chosen)
    lacking = {row.id for row in chosen} - prompts.keys()
    draft.loaded.row_log.leave_out(SPAN_MISSING, lacking)
    kept = [row for row in rows if row.id not in lacking]
    if not kept:
        raise InputError(f"There are only rows {SPAN_MISSING}. Check the run's --data.span.")

    notices = [each for each in draft.notices if each.code != "truncated"]
    if n_cut := sum(draft.tokenized[row.id].is_cut for row in kept if row.id not in prompts):
        message = (
            f"The probe reads only a part of {counted(n_cut, 'row')}, cut to fit the LLM as rows "
            "are in `fit`. With --window, all of every row is read."
        )
        notices.append(Notice("truncated", message))
    extras = {**draft.extras, SCAN: WindowScan(prompts, size)} if prompts else draft.extras
    return replace(draft.with_rows(kept), notices=notices, extras=extras)
