"""Probes every position of a span as the layers of one stack, and tests each against a baseline."""

from dataclasses import replace
from functools import lru_cache
from statistics import median_low

import numpy as np

from cd_lightning.config.errors import Notice
from cd_lightning.config.fields import settings_from
from cd_lightning.config.settings import ProbeSettings
from cd_lightning.data.examples import Example
from cd_lightning.data.writers import as_csv
from cd_lightning.experiments.positions.record import TABLE, AlongSpan, Position
from cd_lightning.llm.token_ids import TokenIds
from cd_lightning.runs.baselines import held_out_scores
from cd_lightning.runs.fitting import Fitting, gathered_scores
from cd_lightning.runs.plan import Plan
from cd_lightning.runs.record import RunRecord
from cd_lightning.runs.states import StateLoader
from cd_lightning.stats.arrays import Array
from cd_lightning.stats.baselines import Document
from cd_lightning.stats.curve import Curve
from cd_lightning.stats.metrics import measure, measure_and_resample
from cd_lightning.stats.scores import Scores
from cd_lightning.stats.significance import above_layer
from cd_lightning.store.keys import SpanKey
from cd_lightning.store.span_states import SpanStates


def places(span: range, count: int) -> list[int]:
    """The positions of `count` tokens along a span. Place k is its token ⌈k · length / count⌉."""
    return [span[(k * len(span) - 1) // count] for k in range(1, count + 1)]


def plan_positions(plan: Plan, count: int) -> Plan:
    """The plan whose layers are all layers of the first place, then of the second, and so on."""
    keys = {}
    for row in plan.keys:
        prompt = plan.tokenized[row]
        keys[row] = tuple(SpanKey(prompt.ids, at, at + 1) for at in places(prompt.tokens, count))
    source = SpanStates(plan.extractor, count)
    source.check_room(list(keys.values()), plan.context.group, 0)
    return replace(plan, source=source, keys=keys, split=replace(plan.split, repeats=[]))


def with_positions(run: RunRecord, states: StateLoader) -> RunRecord:
    """The record with every position's curve. All ranks must call it together."""
    plan = states.plan
    layers = run.n_layers
    count = plan.source.n_layers // layers
    settings = settings_from(ProbeSettings, run.settings, statistics=False, choose_layer=False)
    fitting = Fitting(plan, settings)
    stack, outcome = fitting.trained_on(states.train_batch())
    scores = gathered_scores(stack, states.test_batch(), states.group)
    scores = replace(scores, in_folds=bool(plan.split.folds))

    def resampled(own: Scores) -> Curve:
        return measure_and_resample(own, [run.metric], run.settings.seed)[run.metric]

    curve = resampled(scores)
    of_baselines = states.group.on_each(lambda: _baselines(run, plan, count))
    outputs = np.concatenate([each.outputs for each in of_baselines])
    baseline = resampled(replace(of_baselines[0], outputs=outputs))
    # One test of all cells, so that it is corrected for the positions and the layers together.
    beats = above_layer(curve, baseline, np.arange(count).repeat(layers)).reshape(count, layers)

    usual_length = median_low(len(plan.tokenized[row].tokens) for row in plan.keys)
    positions = []
    for at, token in enumerate(places(range(1, usual_length + 1), count)):
        own = slice(at * layers, (at + 1) * layers)
        interval = (curve.interval or [])[own]
        beating = np.flatnonzero(beats[at]).tolist()
        positions.append(Position(token, curve.values[own], interval, baseline.values[at], beating))
    part = AlongSpan(positions)

    notices = [*states.coverage.notices, *fitting.notices]
    if not all(outcome.converged):
        message = (
            f"Of the probes along the span, {outcome.converged.count(False)} did not converge, "
            "so their scores are unreliable. Raise --model.l2."
        )
        notices.append(Notice("not_converged", message))
    run = replace(run, files=run.files | {TABLE: as_csv(part.columns())})
    return run.with_part(part).with_warnings(notices)


def _baselines(run: RunRecord, plan: Plan, count: int) -> list[Scores]:
    """For each place, the best of three models of the words that it has seen, and their number.

    The test rows choose among them, which can only favour the baseline. One model alone would lose
    a clear length among many words, and a span's few words among those of its prompt.
    """

    @lru_cache(3)  # The span may be the whole prompt, and an encoder's places all see the same.
    def scores_of(documents: tuple[Document, ...]) -> Scores:
        by_row = dict(zip(plan.keys, documents, strict=True))

        def outputs(train: list[Example], test: list[Example]) -> Array:
            known = [by_row[row.id] for row in train]
            new = [by_row[row.id] for row in test]
            labels = plan.labels_of(train)
            return plan.task.text_outputs(known, labels, new, run.settings.class_weight)

        return held_out_scores(plan, outputs)

    best = []
    for place in range(count):
        by_model = zip(*(_documents(plan, row, place) for row in plan.keys), strict=True)
        candidates = map(scores_of, by_model)
        best.append(
            max(candidates, key=lambda own: measure(own, [run.metric])[run.metric].array[0])
        )
    return best


def _documents(plan: Plan, row: int, place: int) -> tuple[Document, Document, Document]:
    """A row up to one place: all of its prompt, only its span, and only the lengths of the two.

    An encoder's token sees what follows it too, so there they go on to the end.
    """
    llm = plan.extractor.llm
    prompt = plan.tokenized[row]
    stop = plan.keys[row][place].stop if llm.is_causal else len(prompt.ids)
    of_prompt = prompt.ids[:stop]
    of_span = prompt.ids[prompt.tokens.start : min(stop, prompt.tokens.stop)]
    lengths = (len(of_prompt), len(of_span))

    def document(ids: TokenIds) -> Document:
        return Document(f"{llm.tokenizer.decode(ids)} .", ids, lengths)  # No text may be empty.

    exact_lengths = f"prompt{len(of_prompt)} span{len(of_span)}"
    return document(of_prompt), document(of_span), Document(exact_lengths, (), lengths)
