"""All that the LLM and its cache know of a run: which model, and what to read.

A field is explained at the `--data.*` flag of its name.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from cd_lightning.config.settings import DeviceMap


@dataclass(frozen=True, kw_only=True)
class ModelChoice:
    """Which model, and how it is loaded.

    Attributes:
        seed: That of any random weights.
        needs_head: Whether the next tokens are needed, and not only the states.
    """

    llm: str
    revision: str | None
    dtype: str
    quantization: Literal["int8", "nf4"] | None
    random_weights: bool
    seed: int
    device_map: DeviceMap | None
    trust_remote_code: bool | None
    cache_dir: Path
    needs_head: bool


@dataclass(frozen=True, kw_only=True)
class Reading:
    """How a text becomes a prompt, and where that is read."""

    site: str
    pooling: str | None
    chat_template: bool
    chat_arguments: dict[str, Any] | None
    special_tokens: str | None
    max_tokens: int | None
    max_new_tokens: int
    stop: list[str] | None


@dataclass(frozen=True, kw_only=True)
class LlmSettings(ModelChoice, Reading):
    """A model, and what is read of it."""
