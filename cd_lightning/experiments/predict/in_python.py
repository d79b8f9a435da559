"""What `Result.predict` does: applies a run's probes to new rows, inside a user's program."""

import copy
import os
import weakref
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch

from cd_lightning.base.devices import CPU, find_device
from cd_lightning.config.errors import InputError
from cd_lightning.config.fields import Tag, check_options, names, values
from cd_lightning.config.settings import DataSettings, InMemory
from cd_lightning.data.readers import memory
from cd_lightning.data.table import IN_MEMORY, Table
from cd_lightning.data.template import TEXT, braced
from cd_lightning.experiments.predict.table import Predictions, predictions
from cd_lightning.experiments.predict.threshold import Threshold, choose_threshold
from cd_lightning.probes.stack import ProbeStack, stack_for
from cd_lightning.runs.checkpoints import CheckpointInfo, check_finished, find_checkpoint
from cd_lightning.runs.files import folder_flags
from cd_lightning.runs.fitting import gathered_scores
from cd_lightning.runs.given_llm import LlmOrName, loading_bars, with_llm
from cd_lightning.runs.plan import Context
from cd_lightning.runs.record import RunRecord
from cd_lightning.runs.settings import data_settings, extended
from cd_lightning.runs.severity import log_warnings
from cd_lightning.runs.states import StateLoader
from cd_lightning.runs.trained import plan_predict, towards_positive


@dataclass
class KeptProbes:
    """A run's trained probes on the CPU, with what it takes to read new rows as the run did.

    Attributes:
        machine_flags: Such as the cache's folder.
        model: A weak reference to a model in memory, so that a result does not keep it alive.
        thresholds: Those that were chosen so far, by layer, false-positive rate and label.
    """

    stack: ProbeStack
    trained: CheckpointInfo
    machine_flags: dict[str, Any]
    model: weakref.ref[Any] | None = None
    tokenizer: Any = None
    thresholds: dict[tuple[int, float, str | None], Threshold] = field(default_factory=dict)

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

    def predict(
        self,
        texts: Any,
        own_table: Table | None,
        layer: int | None,
        rate: float | None,
        llm: LlmOrName | None,
        tokenizer: Any,
        device: str | torch.device | None,
        progress: bool,
        options: dict[str, Any],
    ) -> Predictions:
        """The predictions for `texts`. `own_table` has the run's rows, if they were in memory."""
        trained = self.trained
        layer = trained.layer_to_predict(layer)
        given, table = self._new_rows(texts, options)
        if llm is None and self.model is not None:
            llm = self.model()
        with loading_bars(progress), with_llm(given, llm) as (given, model):
            objects = InMemory(table, model, tokenizer or self.tokenizer)
            context = Context(find_device(device), objects, progress=progress)
            threshold = None
            if rate is not None:
                asked = (layer, rate, given.positive_label)
                if asked not in self.thresholds:
                    own_rows = trained.own_rows_beside(given)
                    own = replace(context, in_memory=replace(objects, table=own_table))
                    self.thresholds[asked] = choose_threshold(trained, *asked, own_rows, own)
                threshold = self.thresholds[asked]
            states = StateLoader(plan_predict(given, context, trained, layer))
            batch = states.test_batch()
            scores = gathered_scores(self.stack, batch, context.group, slice(layer, layer + 1))
            found = predictions(states, trained, towards_positive(scores, states.plan), threshold)
        log_warnings(found.notices)
        return found

    def _new_rows(self, texts: Any, options: dict[str, Any]) -> tuple[DataSettings, Table | None]:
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
