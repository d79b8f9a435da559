"""A folder with a PEFT adapter, such as LoRA's, which names the model that it belongs to."""

import json
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cd_lightning.config.errors import InputError, described

CONFIG = "adapter_config.json"
_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
# An adapter's weights are named by their places in the model with its head.
_AUTO_CLASSES = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
}


@dataclass(frozen=True)
class Adapter:
    """An adapter's files, and the name and the class of the model that it was trained on."""

    folder: Path
    files: list[Path]
    base: str
    revision: str | None
    model_class: str

    @classmethod
    def in_folder(cls, folder: Path) -> "Adapter":
        try:
            config = json.loads((folder / CONFIG).read_bytes())
            base = config["base_model_name_or_path"]
            weights = next(folder / name for name in _WEIGHTS if (folder / name).is_file())
            kind = (config.get("auto_mapping") or {}).get("base_model_class")
        except (OSError, ValueError, LookupError, TypeError, StopIteration) as error:
            raise InputError(
                f"{folder} does not hold a whole adapter: {described(error)}. It needs "
                f"{CONFIG} and {_WEIGHTS[0]}, as PEFT's save_pretrained writes them."
            ) from error
        if not isinstance(base, str) or not base or Path(base, CONFIG).is_file():
            raise InputError(
                f"The adapter in {folder} names no model to go on. Put that model's name or "
                f"folder into its {CONFIG}, as base_model_name_or_path."
            )
        kind = kind or _AUTO_CLASSES.get(config.get("task_type"), "AutoModel")
        return cls(folder, [folder / CONFIG, weights], base, config.get("revision"), kind)

    def put_on(self, model: Any, tower: Any) -> Any:
        """The model in PEFT's wrapper. All of the adapter that lies in `tower` must load."""
        import peft  # Slow to import.

        folder = str(self.folder)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # It warns of what is refused below.
            wrapper = peft.PeftModel.from_pretrained(model, folder, ignore_mismatched_sizes=True)
            loaded = peft.get_peft_model_state_dict(wrapper, save_embedding_layers=False)
        saved = peft.load_peft_weights(folder, device="cpu")
        modules, inside = dict(wrapper.named_modules()), set(tower.modules())
        present = wrapper.state_dict() | loaded

        def is_in_head(key: str) -> bool:
            """Whether the nearest module is outside the tower, and not one that holds it."""
            while key not in modules:
                key = key.rpartition(".")[0]
            return inside.isdisjoint(modules[key].modules())

        for key in sorted(saved.keys() | loaded.keys()):
            fits = key in saved and key in present and saved[key].shape == present[key].shape
            if not fits and not is_in_head(key):
                raise InputError(
                    f"The adapter in {folder} does not fit {self.base}, at {key}. Merge it into "
                    "its model with merge_and_unload(), save that, and pass it as --data.llm."
                )
        return wrapper.eval().requires_grad_(False)
