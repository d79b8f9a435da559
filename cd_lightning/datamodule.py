"""The DataModule: streams prompts through the frozen LLM, and serves the cached states."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar, cast

import torch
from lightning.pytorch import LightningDataModule

from cd_lightning.base.errors import InputError
from cd_lightning.base.team import Team
from cd_lightning.data.options import DataOptions
from cd_lightning.llm import inventory
from cd_lightning.llm.options import (
    DEFAULT_LLM,
    DeviceMap,
    Dtype,
    LlmOptions,
    Pooling,
    Quantization,
)
from cd_lightning.pipeline.checkpoints import NAMES, Trained, find_checkpoint
from cd_lightning.probes.budget import Load
from cd_lightning.probes.rows import WholeBatch
from cd_lightning.reporting import terminal

if TYPE_CHECKING:  # The others are imported when they are used, so that `--help` is quick.
    from cd_lightning.module import LayerProbes
    from cd_lightning.pipeline.planning import Plan
    from cd_lightning.pipeline.serving import Server

DEFAULT_SEED = 0
Plain = TypeVar("Plain", str, int)
Label = str | int | float | bool  # YAML reads 1 and true as a number and a truth.


class UnwantedError(Exception):
    """Ends a run that has been planned, and need not be made."""


class HiddenStateDataModule(LightningDataModule):
    """The LLM, the dataset, and which hidden states are read."""

    server: "Server"

    def __init__(
        self,
        *,
        llm: str = DEFAULT_LLM,
        dataset: str = "geography",
        revision: str | None = None,
        dtype: Dtype = "auto",
        quantization: Quantization | None = None,
        site: str = "mlp_input",
        pooling: Pooling | None = None,
        template: str | None = None,
        noise: bool = False,
        chat_template: bool = False,
        max_tokens: int | None = None,
        trust_remote_code: bool = False,
        random_weights: bool = False,
        device_map: DeviceMap | None = None,
        memory_gb: float | None = None,
        text_column: str | None = None,
        label_column: str | None = None,
        positive_label: Label | None = None,
        classes: list[Label] | None = None,
        subset: str | None = None,
        encoding: str | None = None,
        limit: int | None = None,
        test_size: float = 0.2,
        group_column: str | None = None,
        split_column: str | None = None,
        folds: int | None = None,
        seed: int | None = None,
        data_dir: str | Path | None = None,
        cache_dir: str | Path | None = None,
    ) -> None:
        """The LLM, the dataset, and which hidden states are read.

        Args:
            llm: A model's name on the Hugging Face Hub, or its folder.
            dataset: Your file (CSV, TSV, JSON, JSON Lines, Parquet, xlsx, or lines of a label and a
                text), a saved dataset's folder, an owner/name on the Hub, geography (embedded), or
                one of the paper's: cities, common_claim, counterfact, stsa, imdb, sarcasm,
                hateeval, strategyqa, coinflip.
            revision: The model's branch, tag or commit on the Hub.
            dtype: What the LLM computes in. auto is float32 on a CPU, and 16 bits on a GPU.
            quantization: Quantize the LLM's weights with bitsandbytes.
            site: Where each layer is read: mlp_input (the input of its feed-forward block, as in
                the paper), residual (its output), or a submodule's name, for that one's output.
            pooling: Take the last token's state, or the mean over the prompt. By default the last,
                as in the paper, and for an encoder the mean.
            template: The prompt, with {text} where a row's text goes, and other columns' names in
                braces. By default the dataset's own, and for a file the text alone.
            noise: Put "aaa " or "bbb " before each text, as in the paper's ablation.
            chat_template: Send the prompt as a user's turn in the model's chat template.
            max_tokens: Cut texts so that a prompt has at most this many tokens. By default the
                LLM's context.
            trust_remote_code: Run the Python code that comes with the model. Read it first.
            random_weights: As a control, use the LLM's architecture with untrained weights.
            device_map: Spread a large LLM over several GPUs, the CPU and the disk: auto, another of
                transformers' ways, or a mapping from modules to devices.
            memory_gb: The memory that each rank may use for states and training, beside the LLM.
                What does not fit streams from disk. By default 4, or half of a GPU's free memory.
            text_column: The column of the texts. By default text, or another usual name.
            label_column: The column of the labels. By default label, or another usual name.
            positive_label: Of two labels, the one that F1 and the probabilities are of. By default
                the one that says yes, or else the later one.
            classes: Use only the rows with these labels, such as [cat,dog]. By default all.
            subset: A workbook's sheet, a JSON file's list of rows, or a dataset's configuration,
                split, or configuration/split.
            encoding: A text file's encoding. By default Unicode, or else Windows-1252.
            limit: Use a seeded, stratified sample of this many rows.
            test_size: The share of the rows that is kept for testing.
            group_column: Rows with the same value in this column stay on one side of the split. By
                default the dataset's own groups; none splits by row, as the paper does.
            split_column: A column of train and test, to use as the split in place of a random one.
            folds: Cross-validate with this many folds, so that every row is tested once.
            seed: Seeds the sample, the split, the resamples and the controls. By default the seed
                of seed_everything.
            data_dir: The folder of the datasets' files, which are downloaded there if absent. By
                default CD_LIGHTNING_DATA, or else a folder in your cache folder.
            cache_dir: The folder of cached hidden states. By default CD_LIGHTNING_CACHE, or else
                your cache folder.
        """
        super().__init__()
        seed = int(os.environ.get("PL_GLOBAL_SEED", DEFAULT_SEED) if seed is None else seed)
        self.llm_options = LlmOptions(
            llm=str(llm),
            revision=revision,
            dtype=dtype,
            quantization=quantization,
            site=site,
            pooling=pooling,
            chat_template=chat_template,
            max_tokens=max_tokens,
            trust_remote_code=trust_remote_code,
            random_weights=random_weights,
            seed=seed,
            device_map=device_map,
            memory_gb=memory_gb,
            cache_dir=inventory.cache_root(cache_dir),
        )
        data_dir = data_dir or os.environ.get("CD_LIGHTNING_DATA")
        if isinstance(classes, str):
            raise InputError(f"--data.classes is {classes!r}. Pass a list, such as [cat,dog].")
        self.data_options = DataOptions(
            dataset=os.fspath(dataset),
            data_dir=Path(data_dir or inventory.user_folder() / "data").expanduser(),
            subset=_maybe(str, subset),
            encoding=encoding,
            text_column=_maybe(str, text_column),
            label_column=_maybe(str, label_column),
            group_column=_maybe(str, group_column),
            split_column=_maybe(str, split_column),
            classes=None if classes is None else list(map(str, classes)),
            positive_label=_maybe(str, positive_label),
            template=template,
            noise=noise,
            limit=_maybe(int, limit),
            test_size=float(test_size),
            folds=_maybe(int, folds),
            seed=seed,
        )
        # A checkpoint's run. Lightning reads one only after `setup`, too late for a refusal.
        self.resumes: Trained | None = None
        # Each is shown the plan on rank 0, before the LLM runs, and may refuse it.
        self.reviewers: list[Callable[[Plan], None]] = [_show_account]
        # Asked on rank 0. If it says no, all ranks raise `UnwantedError`.
        self.is_wanted: Callable[[Plan], bool] | None = None

    @classmethod
    def from_run(cls, run: str | os.PathLike[str], **options: Any) -> Self:
        """With the LLM and template of a run, and unless `dataset` is another, with its rows."""
        _, trained = find_checkpoint(run)
        return cls(**trained.flags_for(options.get("dataset"), options.get("subset")) | options)

    @property
    def plan(self) -> "Plan":
        return self.server.plan

    def setup(self, stage: str) -> None:
        """Fills the cache. Not in `prepare_data`, which Lightning runs on one rank per machine.

        `test` and `predict` do it later, when Lightning has restored the probes.
        """
        if stage == "fit":
            from cd_lightning.pipeline.planning import plan_fit

            self._serve(self._agreed(plan_fit))

    def train_dataloader(self) -> WholeBatch:
        """This rank's share of the training rows."""
        return WholeBatch(self.server.own_rows(self.plan.split.train))

    def test_dataloader(self) -> WholeBatch:
        """This rank's share of the run's test rows, or of all rows of another dataset."""
        from cd_lightning.pipeline.reuse import plan_test

        self._serve(self._agreed(plan_test, self._trained()))
        return WholeBatch(self.server.own_rows(self.plan.split.test))

    def predict_dataloader(self) -> WholeBatch:
        """This rank's share of all rows, whose states reach only as deep as they must."""
        from cd_lightning.pipeline.reuse import plan_predict

        trained, layer = self._trained(), self._probes.chosen_layer()
        plan = self._agreed(plan_predict, trained)
        if not all(self._team.gather(lambda: all(plan.cache.holds(plan.prompts.values())))):
            plan = replace(plan, states=plan.states.down_to(layer))
        self._serve(plan)
        return WholeBatch(self.server.own_rows(self.plan.split.test))

    @property
    def _team(self) -> Team:
        if self.trainer is None:
            return Team()
        return Team(self.trainer.global_rank, self.trainer.world_size, self.trainer.local_rank == 0)

    @property
    def _device(self) -> torch.device:
        return self.trainer.strategy.root_device if self.trainer else torch.device("cpu")

    @property
    def _probes(self) -> "LayerProbes":
        return cast("LayerProbes", self.trainer and self.trainer.lightning_module)

    def _trained(self) -> Trained:
        if not hasattr(self._probes, "trained"):
            raise InputError(
                "There are no trained probes. Pass --ckpt_path, or in Python take them from "
                "LayerProbes.from_run."
            )
        return self._probes.trained

    def _agreed(self, make: Callable[..., "Plan"], *more: object) -> "Plan":
        """The plan, which is the same on all ranks."""
        team, made = self._team, []

        def plan_if(wanted: bool) -> None:
            if wanted:
                made.append(plan := make(self.llm_options, self.data_options, self._device, *more))
                if self.resumes is not None:
                    self.resumes.check_resumable(plan.facts)

        # One rank of each machine downloads and hashes, and the others then find that done.
        team.gather(lambda: plan_if(team.leads_machine))
        team.gather(lambda: plan_if(not team.leads_machine))
        (plan,) = made
        team.check_same({k: v for k, v in plan.facts.items() if k not in NAMES})
        return plan

    def _serve(self, plan: "Plan") -> None:
        from cd_lightning.pipeline.serving import Server

        team, is_wanted = self._team, self.is_wanted
        if is_wanted and not team.gather(lambda: team.rank == 0 and is_wanted(plan))[0]:
            raise UnwantedError
        load = self._probes.prepare_for(plan) if self.trainer and plan.split.train else Load()
        team.gather(lambda: [review(plan) for review in self.reviewers if team.rank == 0])
        progress = self.trainer is None or self.trainer.progress_bar_callback is not None
        self.server = Server(plan, team, self._device, self.llm_options.memory_gb, load, progress)


def _maybe(kind: type[Plain], value: Any) -> Plain | None:
    """A notebook's numbers are often numpy's, and its columns' names may be numbers."""
    return None if value is None else kind(value)


def _show_account(plan: "Plan") -> None:
    terminal.show(terminal.wrapped(terminal.account(plan.settings, plan.reading)))
