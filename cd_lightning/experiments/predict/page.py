"""The page of `predict`: one HTML file with the highest rows, and each token's score."""

import base64
from collections.abc import Mapping
from importlib import resources
from typing import Any

import jinja2
import numpy as np

from cd_lightning.config import VERSION
from cd_lightning.data.conversations import ROLES
from cd_lightning.experiments.predict.table import Predictions
from cd_lightning.experiments.predict.tokens import (
    colour_reach,
    score_caveat,
    token_scores,
    whole_prompts,
)
from cd_lightning.experiments.predict.windows import scan_of
from cd_lightning.llm.whole_prompts import WholePrompt
from cd_lightning.probes.stack import ProbeStack
from cd_lightning.runs.plan import Plan
from cd_lightning.runs.record import short
from cd_lightning.runs.severity import grave
from cd_lightning.stats.arrays import Array
from cd_lightning.stats.scores import Scores

MOST_ROWS = 200
MOST_TOKENS = 4000  # Of a longer row, the page has so many around its passage.
MOST_SCORES = 2_000_000  # They take 11 MB.


def rows_that_fit(prompts: Mapping[int, WholePrompt], layers: int) -> dict[int, WholePrompt]:
    """As many of the first rows as a page can have and stay quick."""
    sizes = [layers * min(len(each.ids), MOST_TOKENS) for each in prompts.values()]
    count = int(np.sum(np.cumsum(sizes[:MOST_ROWS]) <= MOST_SCORES))
    return dict(list(prompts.items())[:count])


def page_of(plan: Plan, stack: ProbeStack, layer: int, scores: Scores, table: Predictions) -> bytes:
    """Scores the highest rows' tokens at every layer. All ranks must call it together."""
    assert plan.trained is not None
    n_layers = len(stack.centre)
    order = np.argsort(-scores.outputs[0, 0], kind="stable")[:MOST_ROWS]
    by_id = {row.id: row for row in plan.loaded.rows}
    highest = [by_id[scores.ids[at]] for at in order]
    prompts = rows_that_fit(whole_prompts(plan, highest), n_layers)
    found = token_scores(plan, prompts, stack, range(n_layers)).of_rows
    logits = dict(zip(scores.ids, scores.outputs[0, 0].tolist(), strict=True))
    rows = [
        _excerpt(plan, row, prompt, found[row])
        | _heading(plan, row, table)
        | {"logit": logits[row]}
        for row, prompt in prompts.items()
    ]
    reach = colour_reach(np.concatenate([each[layer] for each in found.values()]))
    has_turns = plan.loaded.template.is_conversation and plan.settings.span in ROLES
    last_turn = ", in that role's last turn" if has_turns else ""
    source = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    template = jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined)
    text: str = template.render(
        version=VERSION,
        llm=short(plan.settings.llm),
        dataset=short(plan.settings.dataset),
        trained_on=short(plan.trained.settings.dataset),
        classes=plan.task.classes,
        n_rows=len(scores.ids),
        window=scan_of(plan).size,
        has_pooled_rows=bool(plan.keys),
        read_at=plan.settings.tokens_in_words + last_turn,
        caveat=score_caveat(plan.trained),
        warnings=grave(table.notices),
        data={"layer": layer, "layers": n_layers, "reach": reach, "rows": rows},
    )
    return text.encode(errors="replace")


def _heading(plan: Plan, row: int, table: Predictions) -> dict[str, Any]:
    cells = {name: own[row] for name, own in table.columns.items()}
    return {
        "place": plan.loaded.row_log.table.place(row),
        "probability": cells["probability"],
        "isFlagged": bool(table.threshold) and cells["prediction"] == plan.task.classes[1],
        "isTooLong": cells.get("too_long") is True,
    }


def _excerpt(plan: Plan, row: int, prompt: WholePrompt, scores: Array) -> dict[str, Any]:
    """The tokens that the page shows of a row, and their `scores`, [layers, tokens], in base 64."""
    window = scan_of(plan).highest.get(row)
    passage = window.tokens if window else range(0)
    length = len(prompt.ids)
    middle = passage.start if window else prompt.spans[-1].stop
    start = max(0, min(middle - MOST_TOKENS // 2, length - MOST_TOKENS))
    stop = min(length, start + MOST_TOKENS)
    return {
        "tokens": prompt.token_texts()[start:stop],
        "scores": base64.b64encode(scores[:, start:stop].astype("<f4").tobytes()).decode(),
        "passage": [passage.start - start, passage.stop - start],
        "omitted": [start, length - stop],
    }
