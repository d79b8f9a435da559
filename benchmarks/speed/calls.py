"""`hidden_states` against plain hooks: in bfloat16, and on a few prompts at a time."""

from statistics import median

import numpy as np
import torch
import transformers

from benchmarks.speed.extraction import BATCH_TOKENS
from benchmarks.speed.extractors import LLM
from benchmarks.speed.lines import Line, note
from benchmarks.speed.workers import Bench, prompts_and_labels
from cd_lightning.base.products import product_dtype

ROWS = 512
OVER_HOOKS = 1.25
ROUNDING = 5e-2
FEW = 5
CALLS = 9
OVER_PLAIN = 1.2


def in_bfloat16(bench: Bench) -> list[Line]:
    if product_dtype(torch.empty(0, dtype=torch.bfloat16, device=bench.device)) != torch.bfloat16:
        note("This CPU lacks the instructions for bfloat16.")
        return []
    tokenizer = transformers.AutoTokenizer.from_pretrained(LLM)
    lengths = {p: len(tokenizer(p)["input_ids"]) for p in prompts_and_labels("stsa", ROWS)[0]}
    prompts = sorted(lengths, key=lengths.__getitem__)
    usual = median(lengths.values())
    sizes = [round(tokens / usual) for tokens in BATCH_TOKENS[bench.device.type]]
    with (
        bench.worker("extractors", "ours in bfloat16") as ours,
        bench.worker("extractors", "hooks in bfloat16") as hooks,
    ):
        ours(list("abcdef"), 0), hooks(list("abcdef"), 2)  # The first call sets things up.
        heat = prompts[len(prompts) // 2 :][: 2 * sizes[-1]]
        size = min(sizes, key=lambda each: hooks(heat, each)[0])
        before, expected = hooks(prompts, size)
        own, found = ours(prompts, 0)
        own = (own + ours(prompts, 0)[0]) / 2
        after = hooks(prompts, size)[0]
    errors = np.linalg.norm(found - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    if not np.median(errors) < ROUNDING:
        raise SystemExit(f"Our states in bfloat16 are off by {np.median(errors):.1e}.")
    work = f"stsa, {len(prompts)} rows in bfloat16"
    return [Line(work, f"hooks, batch {size}", (before + after) / 2, own, OVER_HOOKS)]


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
