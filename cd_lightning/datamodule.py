"""The DataModule: streams prompts through the frozen LLM, and serves the cached states."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol, Self, runtime_checkable

import torch
from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.overrides.distributed import UnrepeatedDistributedSampler
from torch.utils.data import DataLoader

from cd_lightning.base.process_group import ProcessGroup
from cd_lightning.base.signals import handling_sigterm, unwinding_handler
from cd_lightning.config import checks
from cd_lightning.config.errors import InputError
from cd_lightning.config.fields import takes_flags
from cd_lightning.config.settings import DataSettings, InMemory
from cd_lightning.experiments import experiments
from cd_lightning.probes.batch import StateBatch
from cd_lightning.runs.checkpoints import CheckpointInfo, find_checkpoint
from cd_lightning.runs.settings import data_settings, extended
from cd_lightning.tasks import task_for
from cd_lightning.trainer import check_device_map

if TYPE_CHECKING:  # The planning is imported when it is used, so that `--help` is quick.
    from cd_lightning.runs.plan import Context, Plan
    from cd_lightning.runs.states import LabelledStates, StateLoader

LOADER_OPTIONS = ("batch_size", "num_workers")  # No flags, since `LayerProbes` takes all rows.


@runtime_checkable
class Probes(Protocol):
    """What the DataModule asks of `LayerProbes`, whose test rows depend on what they trained on."""

    layer: int | None
    window: int | None

    def checked_info(self) -> CheckpointInfo: ...

    def training_batch(self, rows: StateBatch) -> StateBatch: ...


class HiddenStateDataModule(LightningDataModule):
    """Labelled texts as the hidden states of every layer of a frozen LLM.

    Any LightningModule gets DataLoaders of `(states, labels)`, with states [rows, layers, width],
    from one split into training and test rows. `LayerProbes` gets all rows as one `StateBatch`.
    The LLM runs once, for the prompts that the cache lacks, and never while a batch is read.

    Attributes:
        plan: The rows, their prompts and their split, after `setup`.
        before_extraction: Functions that are given the plan before its states are computed. A
            callback adds one in its `setup`, to show or to refuse what is about to be read.
        in_memory: A notebook's rows, model or states, in place of those that the settings name.
        companions: The settings of later runs, whose states the same pass can give.
    """

    plan: "Plan"

    @takes_flags(extended(DataSettings))
    def __init__(
        self, *, batch_size: int | None = None, num_workers: int = 0, **flags: Any
    ) -> None:
        """
        Args:
            batch_size: The rows in a batch for a LightningModule of your own. By default all, as
                `LayerProbes` always takes them.
            num_workers: The processes that read those batches from the cache.
        """
        super().__init__()
        self.settings = data_settings(**flags)
        task_for(self.settings).check_data_settings(self.settings)
        if batch_size is not None:
            batch_size = checks.positive(int, "rows")("batch_size", batch_size)
        self.batch_size = batch_size
        self.num_workers = num_workers
        self.in_memory = InMemory()
        self.companions: list[DataSettings] = []
        self.before_extraction: list[Callable[[Plan], None]] = []
        self._on_sigterm: Any = None
        self._states: StateLoader | None = None
        self.further_states: dict[str, StateLoader] = {}

    @classmethod
    def from_run(cls, run: str | os.PathLike[str], **options: Any) -> Self:
        """A DataModule with a run's LLM and template, and unless `dataset` is another, its rows."""
        _, trained = find_checkpoint(run)
        return cls(**trained.flags_for(options.get("dataset"), options.get("subset")) | options)

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out all that `setup` makes. A spawned rank calls that again."""
        made = ("plan", "_further_plans")
        state = {name: value for name, value in vars(self).items() if name not in made}
        return state | {"_states": None, "further_states": {}, "before_extraction": []}

    @property
    def n_layers(self) -> int:
        return self.plan.source.n_layers

    @property
    def width(self) -> int:
        return self.extract().coverage.width

    @property
    def classes(self) -> list[str]:
        """The labels' names, in the order of their numbers. A regression has none."""
        return self.plan.task.classes

    def setup(self, stage: str) -> None:
        """Reads, tokenizes and splits the rows, and computes their states.

        `LayerProbes` has more to refuse first, so its states wait until a loader is asked for. In
        `test` and `predict` so do its rows, since Lightning has yet to load the probes.
        """
        from cd_lightning.runs.baselines import check_twins
        from cd_lightning.runs.planning import plan_fit

        self.before_extraction = []
        self._on_sigterm = unwinding_handler()
        if self.trainer is not None:
            check_device_map(self.trainer, self.settings)
        if self._probes and stage != "fit":
            return
        if not self._probes and (self.settings.asks_for_folds or self.settings.repeats):
            raise InputError(
                "A LightningModule of your own gets one split into training and test rows. Leave "
                "out folds and repeats, and pass another seed or a split_column for each split."
            )
        self._plan_with(plan_fit)
        self.plan.context.group.on_each(lambda: check_twins(self.plan))
        if not self._probes:
            self._extract_on_every_machine()
            return
        for reads in (each.reads for each in experiments() if each.reads):
            self._further_plans |= reads(self.plan)

    def train_dataloader(self) -> Iterable[Any]:
        if probes := self._probes:
            return AllRows(probes.training_batch(self.extract().train_batch()))
        shuffling = torch.Generator().manual_seed(self.settings.seed)
        return self._loader(self._dataset("train"), shuffle=True, generator=shuffling)

    def test_dataloader(self) -> Iterable[Any]:
        """The test rows in their order, each on exactly one rank.

        Trained `LayerProbes` are tested on all rows of another dataset that they have not seen.
        """
        from cd_lightning.runs.trained import plan_test

        if probes := self._probes:
            self._plan_with(partial(plan_test, trained=probes.checked_info()))
            return AllRows(self.extract().test_batch())
        rows = self._dataset("test")
        group = self.plan.context.group
        if len(rows) < group.size:
            raise InputError(
                f"There are {group.size} ranks, and only {len(rows)} test rows. Use fewer devices."
            )
        # Lightning's own sampler would repeat rows to even out the ranks.
        sampler = UnrepeatedDistributedSampler(rows, group.size, group.rank, shuffle=False)
        return self._loader(rows, sampler=sampler)

    def predict_dataloader(self) -> Iterable[Any]:
        """The test rows. `LayerProbes` gets all rows, and the layers up to its own `layer`."""
        from cd_lightning.runs.trained import plan_predict

        if not (probes := self._probes):
            return self._loader(self._dataset("test"))
        trained = probes.checked_info()
        layer = trained.layer_to_predict(probes.layer)
        self._plan_with(partial(plan_predict, trained=trained, layer=layer, window=probes.window))
        return AllRows(self.extract().test_batch())

    def extract(self) -> "StateLoader":
        """The plan's states. The first call, which all ranks must make, may run the LLM."""
        from cd_lightning.runs.states import StateLoader

        if self._states is None:
            for hook in self.before_extraction:
                hook(self.plan)
            with self.stopping_at_once():
                self._states = StateLoader(self.plan, self._companion_plans)
                further = self._further_plans.items()
                self.further_states = {name: StateLoader(plan) for name, plan in further}
        return self._states

    def stopping_at_once(self) -> AbstractContextManager[None]:
        """A context for long work. Lightning would put SIGTERM off until a step ends, for hours."""
        return handling_sigterm(self._on_sigterm)

    @property
    def _probes(self) -> Probes | None:
        module = self.trainer.lightning_module if self.trainer else None
        return module if isinstance(module, Probes) else None

    def _plan_with(self, planner: Callable[[DataSettings, "Context"], "Plan"]) -> None:
        from cd_lightning.runs.plan import Context

        context = Context.of(self.trainer, self.in_memory)
        settings = self.settings if self._probes else replace(self.settings, folds=None)
        self._states = None
        self._further_plans: dict[str, Plan] = {}
        with self.stopping_at_once():
            self.plan = planner(settings, context)

    def _companion_plans(self) -> Iterator["Plan"]:
        from cd_lightning.runs.plan import Context
        from cd_lightning.runs.planning import plan_fit

        yield from self._further_plans.values()
        for settings in self.companions:
            with suppress(InputError):  # The later run will report the error itself.
                yield plan_fit(settings, Context(self.plan.context.device))

    def _extract_on_every_machine(self) -> None:
        """Computes the states, and then gives any cache that lacks some of them the rest.

        A sampler may hand any row to any rank, also on a machine with a disk of its own.
        """
        from cd_lightning.runs.states import StateLoader

        if not self.extract().coverage.held.all():
            context = self.plan.context
            alone = replace(self.plan, context=replace(context, group=ProcessGroup()))
            with self.stopping_at_once():
                context.group.on_each(lambda: StateLoader(alone), in_turns=True)

    def _dataset(self, side: str) -> "LabelledStates":
        from cd_lightning.runs.states import LabelledStates

        if not hasattr(self, "plan"):
            self.setup("fit")
        rows = sorted(getattr(self.plan.split, side), key=lambda row: row.id)
        return LabelledStates(self.plan, rows, self.width)

    def _loader(self, rows: "LabelledStates", **options: Any) -> DataLoader[Any]:
        batch_size = self.batch_size or len(rows)
        return DataLoader(rows, batch_size, num_workers=self.num_workers, **options)


class AllRows:
    """The loader of `LayerProbes`, with one batch. So an epoch is one iteration over all rows.

    A DataLoader would get a sampler that repeats rows among the ranks.
    """

    def __init__(self, batch: StateBatch) -> None:
        self._batch = batch

    def __iter__(self) -> Iterator[StateBatch]:
        yield self._batch


def data_of(trainer: Trainer) -> HiddenStateDataModule:
    """A Trainer's DataModule, which must be ours."""
    data = getattr(trainer, "datamodule", None)
    if not isinstance(data, HiddenStateDataModule):
        raise InputError("LayerProbes needs its states: pass datamodule=HiddenStateDataModule().")
    return data
