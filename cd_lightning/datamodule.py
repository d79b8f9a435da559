"""The DataModule: streams prompts through the frozen LLM, and serves the cached states."""

import math
import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningDataModule

from cd_lightning import checkpoints
from cd_lightning.base.errors import Notice
from cd_lightning.base.team import Team
from cd_lightning.data.catalogue import find_dataset
from cd_lightning.data.examples import Example
from cd_lightning.llm import inventory
from cd_lightning.llm.division import readers
from cd_lightning.llm.extraction import Extractor
from cd_lightning.llm.loading import DeviceMap, Dtype, Quantization
from cd_lightning.llm.passes import Pooling
from cd_lightning.llm.supply import Supply, supply_states
from cd_lightning.planning import Plan, Request, make_plan
from cd_lightning.probes.budget import Allowance, allot, budget_bytes
from cd_lightning.probes.rows import Rows, WholeBatch

DEFAULT_SEED = 0


class HiddenStateDataModule(LightningDataModule):
    """The LLM, the dataset, and which hidden states are read."""

    plan: Plan
    supply: Supply

    def __init__(
        self,
        *,
        llm: str = "HuggingFaceTB/SmolLM2-135M",
        dataset: str = "geography",
        revision: str | None = None,
        dtype: Dtype = "auto",
        quantization: Quantization | None = None,
        site: str = "mlp_input",
        pooling: Pooling | None = None,
        template: str | None = None,
        chat_template: bool = False,
        max_tokens: int | None = None,
        trust_remote_code: bool = False,
        device_map: DeviceMap | None = None,
        memory_gb: float | None = None,
        limit: int | None = None,
        test_size: float = 0.2,
        group_column: str | None = None,
        seed: int | None = None,
        data_dir: str | Path | None = None,
        cache_dir: str | Path | None = None,
    ) -> None:
        """The LLM, the dataset, and which hidden states are read.

        Args:
            llm: A model's name on the Hugging Face Hub, or its folder.
            dataset: geography (embedded), or one of the paper's: cities, common_claim,
                counterfact, stsa, imdb, sarcasm, hateeval, strategyqa, coinflip.
            revision: The model's branch, tag or commit on the Hub.
            dtype: What the LLM computes in. auto is float32 on a CPU, and 16 bits on a GPU.
            quantization: Quantize the LLM's weights with bitsandbytes.
            site: Where each layer is read: mlp_input (the input of its feed-forward block, as in
                the paper), residual (its output), or a submodule's name, for that one's output.
            pooling: Take the last token's state, or the mean over the prompt. By default the last,
                as in the paper, and for an encoder the mean.
            template: The prompt, with {text} where a row's text goes. By default the dataset's own.
            chat_template: Send the prompt as a user's turn in the model's chat template.
            max_tokens: Cut texts so that a prompt has at most this many tokens. By default the
                LLM's context.
            trust_remote_code: Run the Python code that comes with the model. Read it first.
            device_map: Spread a large LLM over several GPUs, the CPU and the disk: auto, another of
                transformers' ways, or a mapping from modules to devices.
            memory_gb: The memory that each rank may use for states and training, beside the LLM.
                What does not fit streams from disk. By default 4, or half of a GPU's free memory.
            limit: Use a seeded, stratified sample of this many rows.
            test_size: The share of the rows that is kept for testing.
            group_column: Rows with the same value in this column stay on one side of the split. By
                default the dataset's own groups; none splits by row, as the paper does.
            seed: Seeds the sample and the split. By default the seed of seed_everything.
            data_dir: The folder of the datasets' files, which are downloaded there if absent. By
                default CD_LIGHTNING_DATA, or else a folder in your cache folder.
            cache_dir: The folder of cached hidden states. By default CD_LIGHTNING_CACHE, or else
                your cache folder.
        """
        super().__init__()
        known = find_dataset(dataset)
        group_column = known.group_column if group_column is None else group_column
        data_dir = (
            data_dir or os.environ.get("CD_LIGHTNING_DATA") or inventory.user_folder() / "data"
        )
        self.request = Request(
            llm=str(llm),
            dataset=dataset,
            revision=revision,
            dtype=dtype,
            quantization=quantization,
            site=site,
            pooling=pooling,
            template=known.template if template is None else template,
            chat_template=chat_template,
            max_tokens=max_tokens,
            trust_remote_code=trust_remote_code,
            device_map=device_map,
            memory_gb=memory_gb,
            limit=limit,
            test_size=test_size,
            group_column=None if group_column in ("none", "None") else group_column,
            seed=int(os.environ.get("PL_GLOBAL_SEED", DEFAULT_SEED)) if seed is None else seed,
            data_dir=Path(data_dir).expanduser(),
            cache_dir=inventory.cache_root(cache_dir),
        )
        # A checkpoint's settings. Lightning reads one only after `setup`, too late for a refusal.
        self.resumes: dict[str, Any] | None = None

    def setup(self, stage: str) -> None:
        """Fills the cache. Not in `prepare_data`, which Lightning runs on one rank per machine."""
        team = self.team
        # One rank of each machine downloads and hashes, and the others then find that done.
        team.gather(lambda: self._plan_if(team.leads_machine))
        team.gather(lambda: self._plan_if(not team.leads_machine))
        plan, request = self.plan, self.request
        team.check_same({k: v for k, v in self.settings.items() if k not in ("llm", "revision")})
        memory = budget_bytes(request.memory_gb, torch.device("cpu"))
        share = math.ceil(len(plan.split.train) / team.size)
        self.supply = supply_states(
            Extractor(
                plan.source,
                plan.config,
                plan.cache,
                plan.width,
                self._device,
                request.device_map,
                memory,
            ),
            list(plan.prompts.values()),
            team,
            lambda width: self._allowance(share, width).spill_bytes,
            progress=self.trainer is None or self.trainer.progress_bar_callback is not None,
        )

    def train_dataloader(self) -> WholeBatch:
        """This rank's share of the training rows."""
        return self._loader(self.shares(self.plan.split.train)[self.team.rank])

    def test_dataloader(self) -> WholeBatch:
        """This rank's share of the test rows."""
        return self._loader(self.shares(self.plan.split.test)[self.team.rank])

    def shares(self, rows: Sequence[Example]) -> list[list[Example]]:
        """Each rank's rows. Every row goes to exactly one, in the order of the cache's shards."""
        rows = sorted(rows, key=lambda row: self.plan.prompts[row.id])
        places = {row_id: place for place, row_id in enumerate(self.plan.prompts)}
        ranks = readers(self.supply.held[:, [places[row.id] for row in rows]])
        shares: list[list[Example]] = [[] for _ in self.supply.held]
        for row, rank in zip(rows, ranks, strict=True):
            shares[rank].append(row)
        return shares

    @property
    def team(self) -> Team:
        if self.trainer is None:
            return Team()
        return Team(self.trainer.global_rank, self.trainer.world_size, self.trainer.local_rank == 0)

    @property
    def settings(self) -> dict[str, object]:
        """All that decides the states and the split."""
        return {**asdict(self.plan.settings), **asdict(self.plan.fingerprints)}

    @property
    def notices(self) -> list[Notice]:
        notices = [*self.plan.notices, *self.supply.notices]
        rows = max(map(len, self.shares(self.plan.split.train)))
        least = self._allowance(rows, self.supply.width).least_bytes / 1e9
        if (given := self.request.memory_gb) is not None and given < least:
            message = (  # Rounded up, so that the figure can be passed as it stands.
                f"--data.memory_gb is {given:g}, but these states need at least "
                f"{1.005 * least:.3g}, which is what the run used."
            )
            notices.append(Notice("over_budget", message))
        return notices

    @property
    def _device(self) -> torch.device:
        return self.trainer.strategy.root_device if self.trainer else torch.device("cpu")

    def _plan_if(self, wanted: bool) -> None:
        if wanted:
            self.plan = make_plan(self.request, self._device)
            if self.resumes is not None:
                checkpoints.check_resumable(self.resumes, self.settings)

    def _allowance(self, rows: int, width: int) -> Allowance:
        return allot(
            budget_bytes(self.request.memory_gb, self._device),
            (self.plan.cache.spec.layers, rows, width),
            self.team.size,
            self.request.cache_dir / inventory.SCRATCH,
        )

    def _loader(self, rows: Sequence[Example]) -> WholeBatch:
        width = self.supply.width
        states = self.plan.cache.states([self.plan.prompts[row.id] for row in rows], width)
        labels = torch.tensor([row.label for row in rows], dtype=torch.long)
        return WholeBatch(Rows(states, labels, self._allowance(len(rows), width)))
