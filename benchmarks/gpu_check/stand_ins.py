"""Models with real shapes and random weights, and made-up prompts with real lengths and sharing."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = 512
_SIZES = (
    *("hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "vocab_size"),
)
# As the real ones, the tiny models have words that the tokenizer lacks.
_TINY = (32, 48, 3, 4, 2, 8, 2 * WORDS)
MODELS: dict[str, tuple[str, tuple[int, ...], dict[str, int]]] = {
    "Gemma 2B": ("gemma", (2048, 16384, 18, 8, 1, 256, 256_000), {}),
    "Llama 3 8B": ("llama", (4096, 14336, 32, 32, 8, 128, 128_256), {}),
    "Granite 3B, experts": (
        "granitemoe",
        (1536, 512, 32, 24, 8, 64, 49_155),
        {"num_local_experts": 40, "num_experts_per_tok": 8},
    ),
    "Gemma 3 1B, windows": ("gemma3_text", (1152, 6912, 26, 4, 1, 256, 262_144), {}),
    "LFM2 1.2B, hybrid": ("lfm2", (2048, 12288, 16, 32, 8, 64, 65_536), {}),
}
# Each layer's type, by its first letter. A model that is cut short keeps its last layers.
_LAYER_TYPES = {"gemma3_text": "sssssf" * 4 + "ss", "lfm2": "ccfccfccfcfcfcfc"}
_TYPES = {"s": "sliding_attention", "f": "full_attention", "c": "conv"}
WINDOW = 512
SHORT_WINDOW = 16  # Of a model that is cut short, so that all but the shortest prompts fill it.


@dataclass(frozen=True)
class Prompts:
    """Made-up prompts. All share their first `prefix` tokens, and pairs share `paired` more.

    The number of a prompt's own tokens is log-normal, with this `median` and `spread`.
    """

    rows: int
    prefix: int
    paired: int
    median: int
    spread: float

    def texts(self) -> list[str]:
        random = np.random.default_rng(0)

        def words(count: float) -> list[str]:
            numbers = random.integers(2, WORDS, max(1, round(count))).tolist()
            return [f"w{each}" for each in numbers]

        start = words(self.prefix)
        found = []
        for _ in range(self.rows // 2):
            both = start + words(self.paired)
            lengths = random.lognormal(np.log(self.median), self.spread, 2)
            found += [" ".join(both + words(each)) for each in lengths]
        return found


# Fitted to the datasets' prompts, of whose tokens the prefix tree keeps 23%, 97% and 99%.
DATASETS = {
    "Cities": Prompts(1496, prefix=12, paired=5, median=2, spread=0.2),
    "STSA": Prompts(6920, prefix=1, paired=1, median=52, spread=0.21),
    "IMDb": Prompts(2000, prefix=1, paired=1, median=260, spread=0.62),
}


def tokenizer() -> Any:
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(WORDS)}, unk_token="w1"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0")


def config(name: str, is_tiny: bool, layers: int | None = None) -> Any:
    kind, sizes, counts = MODELS[name]
    own = dict(zip(_SIZES, _TINY if is_tiny else sizes, strict=True))
    others: dict[str, Any] = {key: each // 4 if is_tiny else each for key, each in counts.items()}
    own["num_hidden_layers"] = layers or own["num_hidden_layers"]
    if kind in _LAYER_TYPES:
        letters = _LAYER_TYPES[kind][-own["num_hidden_layers"] :]
        others["layer_types"] = [_TYPES[each] for each in letters]
    if kind == "gemma3_text":
        others["sliding_window"] = SHORT_WINDOW if layers or is_tiny else WINDOW
    # Granite's default scale is 1, where the others have this one.
    scale = {"attention_multiplier": own["head_dim"] ** -0.5} if kind == "granitemoe" else {}
    return transformers.AutoConfig.for_model(
        kind, **own, **others, **scale, max_position_embeddings=8192
    )


def model(config: Any, device: torch.device, dtype: torch.dtype) -> Any:
    torch.manual_seed(0)
    with device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def flop_per_token(model: Any) -> float:
    """The FLOPs that one token takes in the layers' weights that it meets."""
    config = model.config
    share = getattr(config, "num_experts_per_tok", 1) / getattr(config, "num_local_experts", 1)
    weights = model.model.layers.parameters()
    return float(2 * sum(each.numel() * (share if each.ndim == 3 else 1) for each in weights))
