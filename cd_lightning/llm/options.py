"""The flags that choose the states. This imports no transformers, so that `--help` is quick."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from cd_lightning.base.errors import InputError, check_choice, check_positive, check_truth

DEFAULT_LLM = "HuggingFaceTB/SmolLM2-135M"
Dtype = Literal["auto", "float32", "bfloat16", "float16"]
Quantization = Literal["int8", "nf4"]
Pooling = Literal["last", "mean"]
Spread = Literal["auto", "balanced", "balanced_low_0", "sequential"]
DeviceMap = Spread | dict[str, int | str]
TokenIds = tuple[int, ...]


@dataclass(frozen=True)
class LlmOptions:
    """As `HiddenStateDataModule` describes them. A `model` in memory stands in for `llm`."""

    cache_dir: Path
    llm: str = DEFAULT_LLM
    revision: str | None = None
    dtype: Dtype = "auto"
    quantization: Quantization | None = None
    site: str = "mlp_input"
    pooling: Pooling | None = None
    chat_template: bool = False
    max_tokens: int | None = None
    trust_remote_code: bool = False
    random_weights: bool = False
    seed: int = 0
    device_map: DeviceMap | None = None
    memory_gb: float | None = None
    model: Any = None
    tokenizer: Any = None
    without_weights: bool = False  # For a plan that is only looked at. Its fingerprint is empty.

    def __post_init__(self) -> None:
        check_choice("--data.dtype", self.dtype, Dtype)
        for name, choices in (("pooling", Pooling), ("quantization", Quantization)):
            if getattr(self, name) is not None:
                check_choice(f"--data.{name}", getattr(self, name), choices)
        if not isinstance(self.device_map, dict | None):
            check_choice("--data.device_map", self.device_map, Spread)
        for name in ("chat_template", "trust_remote_code", "random_weights"):
            check_truth(f"--data.{name}", getattr(self, name))
        if self.random_weights and (self.quantization or self.device_map or self.model is not None):
            raise InputError(
                "--data.random_weights builds a named model on one device. It cannot be used with "
                "--data.quantization, --data.device_map or a model in memory."
            )
        check_positive("--data.max_tokens", self.max_tokens, "tokens")
        check_positive("--data.memory_gb", self.memory_gb, "gigabytes")

    @property
    def location(self) -> str:
        """The LLM's name, as it would be found from any folder."""
        path = os.path.expanduser(self.llm)
        return os.path.realpath(path) if os.path.isdir(path) else self.llm
