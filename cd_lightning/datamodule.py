"""The DataModule: streams prompts through the frozen LLM, and serves the cached states."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import platformdirs
import torch
from lightning.pytorch import LightningDataModule

from cd_lightning.base.errors import InputError, Notice, check_choice
from cd_lightning.data.catalogue import find_dataset
from cd_lightning.data.examples import Example, check_template, fingerprint, render
from cd_lightning.data.loading import load_examples
from cd_lightning.data.split import Split, check_seed, sample, split
from cd_lightning.llm import loading
from cd_lightning.llm.cache import StateCache, StateSpec
from cd_lightning.llm.extraction import Extraction, extract
from cd_lightning.llm.fingerprint import weights_fingerprint
from cd_lightning.llm.loading import Dtype, Quantization
from cd_lightning.llm.passes import Pooling
from cd_lightning.llm.prompts import TokenIds, check_tokens, tokenize
from cd_lightning.llm.source import Source, find_source
from cd_lightning.probes.rows import Rows, WholeBatch
from cd_lightning.reporting.result import Fingerprints, Settings

DEFAULT_SEED = 0


@dataclass(frozen=True)
class Plan:
    """All that is settled before the weights load. `prompts` are by the rows' ids."""

    source: Source
    spec: StateSpec
    cache: StateCache
    split: Split
    prompts: dict[int, TokenIds]
    settings: Settings
    fingerprints: Fingerprints
    notices: list[Notice]


class HiddenStateDataModule(LightningDataModule):
    """The LLM, the dataset, and which hidden states are read."""

    def __init__(
        self,
        *,
        llm: str = "HuggingFaceTB/SmolLM2-135M",
        dataset: str = "geography",
        revision: str | None = None,
        dtype: Dtype = "auto",
        quantization: Quantization | None = None,
        site: str = "mlp_input",
        pooling: Pooling = "last",
        template: str | None = None,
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
            pooling: Take the last token's state, as in the paper, or the mean over the prompt.
            template: The prompt, with {text} where a row's text goes. By default the dataset's own.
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
        self._llm, self._revision, self._dtype = str(llm), revision, dtype
        self._quantization, self._site, self._pooling = quantization, site, pooling
        self._dataset_name, self._dataset = dataset, find_dataset(dataset)
        self._template = self._dataset.template if template is None else template
        self._limit, self._test_size = limit, test_size
        self._group_column = self._dataset.group_column if group_column is None else group_column
        if self._group_column in ("none", "None"):
            self._group_column = None
        self._seed = int(os.environ.get("PL_GLOBAL_SEED", DEFAULT_SEED)) if seed is None else seed
        home = platformdirs.user_cache_path("cd_lightning")
        self._data_dir = _folder(data_dir, "CD_LIGHTNING_DATA", home / "data")
        self._cache_dir = _folder(cache_dir, "CD_LIGHTNING_CACHE", home)
        self._check_arguments()
        self._plan: Plan | None = None
        self.extraction: Extraction | None = None
        self.notices: list[Notice] = []

    @property
    def plan(self) -> Plan:
        if self._plan is None:
            self._plan = self._make_plan()
        return self._plan

    def prepare_data(self) -> None:
        """Fills the cache. Lightning runs this once per machine, and lets it take any time."""
        self._plan = None  # The weights or the device may have changed since the last fit.
        plan = self.plan
        progress = self.trainer is None or self.trainer.progress_bar_callback is not None
        self.extraction, notices = extract(
            plan.source, plan.spec, plan.cache, list(plan.prompts.values()), self._device, progress
        )
        self.notices = [*plan.notices, *notices]

    def train_dataloader(self) -> WholeBatch:
        """This rank's share of the training rows. Every row goes to exactly one rank."""
        rank, ranks = (
            (self.trainer.global_rank, self.trainer.world_size) if self.trainer else (0, 1)
        )
        return self._loader(self.plan.split.train[rank::ranks])

    def test_dataloader(self) -> WholeBatch:
        """All of the test rows, on any rank."""
        return self._loader(self.plan.split.test)

    @property
    def state_shape(self) -> tuple[int, int]:
        """(layers, width)."""
        layers, _, width = self._loader([]).rows.states.shape
        return layers, width

    @property
    def _device(self) -> torch.device:
        return self.trainer.strategy.root_device if self.trainer else torch.device("cpu")

    def _loader(self, rows: Sequence[Example]) -> WholeBatch:
        # Without rows, any one is read for the sake of its shape.
        prompts = [self.plan.prompts[row.id] for row in rows or self.plan.split.train[:1]]
        states = self.plan.cache.read(prompts)[:, : len(rows)]
        return WholeBatch(Rows(states, torch.tensor([row.label for row in rows], dtype=torch.long)))

    def _check_arguments(self) -> None:
        check_template(self._template)
        check_choice("--data.dtype", self._dtype, Dtype)
        check_choice("--data.pooling", self._pooling, Pooling)
        if self._quantization is not None:
            check_choice("--data.quantization", self._quantization, Quantization)
        if not 0 < self._test_size < 1:
            raise InputError(f"--data.test_size is {self._test_size}. Pass a share such as 0.2.")
        if self._limit is not None and self._limit < 1:
            raise InputError(f"--data.limit is {self._limit}. Pass a number of rows, or omit it.")
        check_seed("--data.seed", self._seed)

    def _make_plan(self) -> Plan:
        """The quick checks come first, so that a mistake does not wait for a download."""
        rows = load_examples(self._dataset, self._data_dir, self._group_column)
        rows = sample(rows, self._limit or len(rows), self._seed)
        parts = split(rows, self._test_size, self._seed)
        source = find_source(self._llm, self._revision)
        config = loading.load_config(source)
        texts = [render(self._template, row.text) for row in rows]
        prompts = tokenize(loading.load_tokenizer(source), texts)
        notices = check_tokens(prompts, config)
        spec = StateSpec(
            weights=weights_fingerprint(source, self._cache_dir / "hashes"),
            dtype=loading.resolve_dtype(self._dtype, self._device),
            quantization=self._quantization,
            site=self._site,
            pooling=self._pooling,
            layers=config.num_hidden_layers,
        )
        settings = Settings(
            llm=self._llm,
            revision=source.commit,
            dataset=self._dataset_name,
            classes=list(self._dataset.classes),
            template=self._template,
            site=spec.site,
            pooling=spec.pooling,
            dtype=spec.dtype,
            quantization=spec.quantization,
            limit=self._limit,
            test_size=self._test_size,
            group_column=self._group_column,
            seed=self._seed,
        )
        return Plan(
            source=source,
            spec=spec,
            cache=StateCache(self._cache_dir, spec),
            split=parts,
            prompts={row.id: ids for row, ids in zip(rows, prompts, strict=True)},
            settings=settings,
            fingerprints=Fingerprints(
                spec.weights, fingerprint(rows), fingerprint(parts.train, parts.test)
            ),
            notices=notices,
        )


def _folder(given: str | Path | None, variable: str, default: Path) -> Path:
    return Path(given or os.environ.get(variable) or default).expanduser()
