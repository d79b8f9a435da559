"""`hidden_states` against plain hooks: in bfloat16, and on a few prompts at a time."""

from statistics import median

import numpy as np
import torch
import transformers

from benchmarks.speed.extractors import LLM
from benchmarks.speed.lines import Line, note
from benchmarks.speed.workers import Bench, prompts_and_labels
from cd_lightning.base.products import product_dtype
from cd_lightning.config.settings import DataSettings
from cd_lightning.data.loading import load_rows

ROWS = 800
BATCH = 32
TURNS = 3
OVER_HOOKS = 1.25
ROUNDING = 5e-2
FEW = 5
CALLS = 9
OVER_PLAIN = 1.2


def in_bfloat16(bench: Bench) -> list[Line]:
    """STSA's prompts, which share little, and its sentences alone, which are shorter."""
    if product_dtype(torch.empty(0, dtype=torch.bfloat16, device=bench.device)) != torch.bfloat16:
        note("This CPU lacks the instructions for bfloat16.")
        return []
    tokenizer = transformers.AutoTokenizer.from_pretrained(LLM)
    loaded = load_rows(DataSettings(dataset="stsa", limit=ROWS))
    kinds = {
        "prompts": [loaded.template.render(row.texts) for row in loaded.rows],
        "sentences": [row.texts[0] for row in loaded.rows],
    }
    lines = []
    with (
        bench.worker("extractors", "ours in bfloat16") as ours,
        bench.worker("extractors", "hooks in bfloat16") as hooks,
    ):
        ours(list("abcdef"), 0), hooks(list("abcdef"), 2)  # The first call sets things up.
        for kind, texts in kinds.items():
            texts.sort(key=lambda text: len(tokenizer(text)["input_ids"]))
            times = []
            for _ in range(TURNS):
                theirs, expected = hooks(texts, BATCH)
                own, found = ours(texts, 0)
                times.append((theirs, own))
            note(kind, times)
            errors = np.linalg.norm(found - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
            if not np.median(errors) < ROUNDING:
                raise SystemExit(f"Our states in bfloat16 are off by {np.median(errors):.1e}.")
            theirs, own = map(median, zip(*times, strict=True))
            work = f"stsa, {len(texts)} {kind} in bfloat16"
            lines.append(Line(work, f"hooks, batch {BATCH}", theirs, own, OVER_HOOKS))
    return lines


def later_calls(bench: Bench) -> list[Line]:
    prompts = prompts_and_labels("cities", FEW * (1 + CALLS))[0]
    pairs = []
    with bench.worker("extractors", "ours") as ours, bench.worker("extractors", "hooks") as plain:
        for call in range(1 + CALLS):
            some = prompts[call :: 1 + CALLS]
            pairs.append((plain(some, 1)[0], ours(some, 0)[0]))
    theirs, own = map(median, zip(*pairs[1:], strict=True))
    work = f"a later call, on {FEW} new prompts"
    return [Line(work, "their plain passes", theirs, own, at_most=OVER_PLAIN)]
