"""Applies a run's probes to new rows inside a user's program, as the methods of `Result` do."""

import copy
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from pandas import DataFrame

from cd_lightning.base.devices import CPU, find_device
from cd_lightning.base.files import write_whole
from cd_lightning.config.errors import InputError
from cd_lightning.config.fields import Tag, check_options, names, values
from cd_lightning.config.settings import DataSettings, InMemory
from cd_lightning.data.examples import Example
from cd_lightning.data.readers import memory
from cd_lightning.data.table import IN_MEMORY, Table
from cd_lightning.data.template import TEXT, braced
from cd_lightning.experiments.predict.page import page_of
from cd_lightning.experiments.predict.question import Question
from cd_lightning.experiments.predict.table import predictions
from cd_lightning.experiments.predict.threshold import Threshold
from cd_lightning.experiments.predict.tokens import check_has_direction, token_scores, whole_prompts
from cd_lightning.llm.drafts import SPAN_MISSING
from cd_lightning.llm.saved import reusing_llms
from cd_lightning.llm.whole_prompts import WholePrompt
from cd_lightning.probes.stack import ProbeStack, stack_for
from cd_lightning.runs.checkpoints import CheckpointInfo, check_finished, find_checkpoint
from cd_lightning.runs.files import folder_flags
from cd_lightning.runs.given_llm import loading_bars, with_llm
from cd_lightning.runs.plan import Context, Plan
from cd_lightning.runs.record import RunRecord
from cd_lightning.runs.result import Result
from cd_lightning.runs.settings import data_settings, extended
from cd_lightning.runs.severity import log_warnings
from cd_lightning.runs.states import StateLoader
from cd_lightning.runs.trained import plan_predict, plan_unlabelled, predicted_scores
from cd_lightning.stats.arrays import Array


@dataclass
class KeptProbes:
    """A run's trained probes on the CPU, with what it takes to read new rows as the run did.

    Attributes:
        machine_flags: Such as the cache's folder.
        model: A weak reference to a model in memory, so that a result does not keep it alive.
        thresholds: Those that were chosen so far, on the run's rows: see `Question`.
    """

    stack: ProbeStack
    trained: CheckpointInfo
    machine_flags: dict[str, Any]
    model: weakref.ref[Any] | None = None
    tokenizer: Any = None
    thresholds: dict[tuple[int, float, int], Threshold] = field(default_factory=dict)

    @classmethod
    def of(
        cls, stack: ProbeStack, trained: CheckpointInfo, given: DataSettings, objects: InMemory
    ) -> Self:
        model = None if objects.model is None else weakref.ref(objects.model)
        on_cpu = copy.deepcopy(stack).requires_grad_(False).to(CPU)
        return cls(on_cpu, trained, values(given, Tag.MACHINE), model, objects.tokenizer)

    @classmethod
    def from_folder(cls, run: RunRecord) -> Self:
        if run.folder is None:
            raise InputError(
                "These probes were trained on given states, so no texts can be read for them. "
                "Apply result.weight and result.bias to new states."
            )
        path, trained = find_checkpoint(run.folder)
        check_finished(path, trained)
        stored = torch.load(path, map_location=CPU, weights_only=True)["state_dict"]
        tensors = {name.removeprefix("stack."): each for name, each in stored.items()}
        stack = stack_for(tensors, trained.settings.probe)
        stack.load_state_dict(tensors)
        return cls(stack, trained, folder_flags(run))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"model": None, "tokenizer": None}  # A weak reference has no pickle.

    @contextmanager
    def reading(
        self,
        texts: Any,
        llm: Any = None,
        tokenizer: Any = None,
        device: str | torch.device | None = None,
        progress: bool = True,
        **options: Any,
    ) -> Iterator[tuple[DataSettings, Context]]:
        """Gives the settings and the context that read `texts`. The LLM is loaded at most once."""
        given, table = self.new_rows(texts, options)
        if llm is None and self.model is not None:
            llm = self.model()
        with loading_bars(progress), reusing_llms(), with_llm(given, llm) as (given, model):
            objects = InMemory(table, model, tokenizer or self.tokenizer)
            yield given, Context(find_device(device), objects, progress=progress)

    def new_rows(self, texts: Any, options: dict[str, Any]) -> tuple[DataSettings, Table | None]:
        """The settings that read `texts`, and their table if it is in memory."""
        known = names(extended(DataSettings), ~Tag(0), but=Tag.SPLIT)
        check_options("predict", options, set(known) - {"dataset"})
        table = None
        if not isinstance(texts, str | os.PathLike):
            table = memory.from_object(texts, options.get("subset"))
            fields = set(braced(options.get("template") or self.trained.settings.template or ""))
            if table.columns == [TEXT] and len(fields) == 1:  # A list fills a template's one field.
                table = replace(table, columns=list(fields))
        elif " " in str(texts) and not os.path.exists(os.path.expanduser(texts)):
            raise InputError("texts is one string, and no file. Pass a list of texts.")
        dataset = os.fspath(texts) if table is None else IN_MEMORY
        flags = self.trained.flags_to_predict(dataset, options.get("subset"))
        if table is not None:  # New rows in memory have the same name as any of the run's.
            flags = {name: flags[name] for name in names(self.trained.settings, Tag.STATES)}
        flags |= self.machine_flags | options
        flags["dataset"] = dataset
        return data_settings(**flags), table


def probes_of(result: Result) -> KeptProbes:
    probes: KeptProbes = result.kept_probes or KeptProbes.from_folder(result)
    result.kept_probes = probes
    return probes


def predict(
    result: Result,
    texts: Any,
    layer: int | None,
    window: int | None,
    rate: float | None,
    negatives: Any,
    page: str | os.PathLike[str] | None,
    running: dict[str, Any],
    options: dict[str, Any],
) -> DataFrame:
    """Does the work of `Result.predict`. `running` has its LLM, tokenizer, device and progress."""
    probes = probes_of(result)
    trained = probes.trained
    whole_file = options | {"subset": None, "limit": None}
    question = Question(
        layer=trained.layer_to_predict(layer),
        window=window,
        rate=rate,
        negatives=None if negatives is None else probes.new_rows(negatives, whole_file),
        page=Path(page).expanduser() if page else None,
        own_table=result.rows_in_memory,
        known=probes.thresholds,
    )
    with probes.reading(texts, **running, **options) as (given, context):
        question.check(trained, given)
        plan = plan_predict(given, context, trained, question.layer, window)
        threshold = question.prepare(plan, probes.stack)
        states = StateLoader(plan)
        scores = predicted_scores(probes.stack, states.test_batch(), plan, question.layer)
        table = predictions(states, trained, scores, threshold)
        if question.page:
            write_whole(question.page, page_of(plan, probes.stack, question.layer, scores, table))
    log_warnings(table.notices)
    return DataFrame(table.columns)


def token_table(
    result: Result, texts: Any, layer: int | None, options: dict[str, Any]
) -> DataFrame:
    """Does the work of `Result.token_scores`."""
    probes = probes_of(result)
    trained = probes.trained
    check_has_direction(trained, "A token's score")
    layers = range(result.n_layers)
    if layer is not None:
        layers = range(trained.layer_to_predict(layer), layer + 1)
    with probes.reading(texts, **options) as (given, context):
        plan = plan_unlabelled(given, context, trained, keeps_cut_off=True, extras={})
        rows = plan.loaded.rows
        prompts = whole_prompts(plan, rows)
        if lacking := [row.id for row in rows if row.id not in prompts]:
            place = plan.loaded.row_log.table.place(lacking[0])
            raise InputError(f"The row in {place} is one {SPAN_MISSING}. Leave it out.")
        found = token_scores(plan, prompts, probes.stack, layers)
    log_warnings(each for each in [*plan.notices, *found.notices] if each.code != "truncated")
    parts = [
        _token_columns(plan, row, prompts[row.id], found.of_rows[row.id], layers) for row in rows
    ]
    return DataFrame({name: np.concatenate([part[name] for part in parts]) for name in parts[0]})


def _token_columns(
    plan: Plan, row: Example, prompt: WholePrompt, scores: Array, layers: range
) -> dict[str, Any]:
    """One row's share of the table: all layers of its first token, then of the next, and so on."""
    texts = plan.loaded.template.contents(row.texts)
    if plan.responses:
        texts = (plan.responses[row.id].text,)
    tokens = np.flatnonzero(prompt.is_in_span)
    spelled = np.array([prompt.text_at(range(at, at + 1)) for at in tokens], dtype=object)
    starts, ends = prompt.offsets_in(texts)[tokens].T.repeat(len(layers), axis=1)
    return {
        "row": np.full(len(starts), row.id),
        "token": spelled.repeat(len(layers)),
        "start": starts,
        "end": ends,
        "layer": np.tile(layers, len(tokens)),
        "score": scores[:, tokens].T.ravel().astype(float),
    }
