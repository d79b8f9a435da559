"""Checks a whole `trace` against patching by plain hooks."""

import tempfile
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch

import cd_lightning
from benchmarks import ours
from benchmarks.gpu_check import stand_ins
from benchmarks.gpu_check.rows import Row, error, failures
from cd_lightning.experiments.trace.route import TwinRows
from cd_lightning.llm.architecture import is_hybrid
from tests.plain_patching import PlainPatching

TEMPLATE = "{subject} {verb} w9"
VERBS = {"a": "w5", "b": "w6 w7"}  # The twins have unlike lengths.
TRAINING_PAIRS, TEST_PAIRS = 4, 2
TOLERANCE = 1e-3


def of_model(model: Any) -> Iterator[Row]:
    tokenizer = stand_ins.tokenizer()
    subjects = [f"w{10 + n} w{30 + n}" for n in range(TRAINING_PAIRS + TEST_PAIRS)]
    tested = subjects[:TEST_PAIRS]
    twins = [
        [
            tokenizer(TEMPLATE.format(subject=each, verb=verb))["input_ids"]
            for verb in VERBS.values()
        ]
        for each in tested
    ]
    words = _favoured_words(model, twins)
    rows = [
        (subject, verb, label, "test" if subject in tested else "train")
        for subject in subjects
        for label, verb in VERBS.items()
    ]
    columns = zip(("subject", "verb", "label", "split"), zip(*rows, strict=True), strict=True)
    # So few rows cannot show a significant behaviour, without which nothing would be patched.
    any_gap_counts = mock.patch.object(TwinRows, "_lack", return_value=None)
    with tempfile.TemporaryDirectory() as folder, any_gap_counts:
        found = cd_lightning.trace(
            {name: list(values) for name, values in columns},
            groups="subject",
            split_column="split",
            template=TEMPLATE,
            unequal_spans="last",
            answers={label: f" w{word}" for label, word in zip(VERBS, words, strict=True)},
            llm=model,
            tokenizer=tokenizer,
            device=model.device,
            progress=False,
            cache_dir=folder,
            data_dir=folder,
        )
    is_whole = not is_hybrid(model.config)  # A hybrid model has layers without heads.
    lacks = ("slow_path", "no_heads", "no_parts") if is_whole else ("slow_path",)
    yield from failures(ours.fallbacks(model, (w for w in found.warnings if w.code in lacks)))
    answers = [[word] for word in words]
    oracles = [PlainPatching(model, *pair, answers) for pair in twins]
    oracles += [PlainPatching(model, *pair[::-1], answers[::-1]) for pair in twins]
    yield from _compared(found, oracles, is_whole)


@torch.no_grad()
def _favoured_words(model: Any, twins: list[list[list[int]]]) -> list[int]:
    """For each label, the word that its prompts favour most, which gives the model a behaviour."""

    def logits(ids: list[int]) -> torch.Tensor:
        output = model(input_ids=torch.tensor([ids], device=model.device), use_cache=False)
        return output.logits[0, -1, : stand_ins.WORDS].cpu()

    lead = torch.stack([logits(first) - logits(second) for first, second in twins])
    lead[:, :2] = 0  # The tokenizer's special tokens.
    return [int(lead.amin(0).argmax()), int(lead.amax(0).argmin())]


def _compared(
    found: cd_lightning.Trace, oracles: list[PlainPatching], is_whole: bool
) -> Iterator[Row]:
    """The errors of the effects and of the lens, as shares of the gap between twins."""
    gap = np.mean([each.gap for each in oracles])

    def worst(values: Any, expected: Any) -> float:
        return float(abs(np.asarray(values) - expected).max())

    def verb(ids: list[int]) -> range:
        return range(2, len(ids) - 1)

    by_span = {
        "verb": [each.span_shifts(verb(each.ids), verb(each.twin_ids)) for each in oracles],
        "prompt": [
            each.span_shifts([len(each.ids) - 1], [len(each.twin_ids) - 1]) for each in oracles
        ],
    }
    table = found.to_dataframe()
    effects = [table.effect[table.span == name] for name in by_span]
    expected = np.mean(list(by_span.values()), axis=1) / gap
    yield error("trace, spans", worst(effects, expected), TOLERANCE)
    margins = np.mean([each.margins() for each in oracles], axis=0)
    yield error("trace, lens", worst(found.lens.margin, margins) / gap, TOLERANCE)
    if not is_whole:
        return
    parts = found.parts[found.parts.span == "verb"]
    names = ("attention", "mlp")
    shifts = [
        [e.span_shifts(verb(e.ids), verb(e.twin_ids), name) for e in oracles] for name in names
    ]
    effects = [parts.effect[parts.part == name] for name in names]
    off = np.inf if parts.empty else worst(effects, np.mean(shifts, axis=1) / gap)
    yield error("trace, parts", off, TOLERANCE)
    heads = found.heads.iloc[[0, len(found.heads) // 2, -1]]
    places = zip(heads["layer"], heads["head"], strict=True)
    shifts = [[each.head_shift(place) for each in oracles] for place in places]
    yield error("trace, heads", worst(heads.effect, np.mean(shifts, axis=1) / gap), TOLERANCE)
