"""Reads a PEFT adapter, such as LoRA, from its folder, and applies it to its base model."""

import json
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from cd_lightning.config.errors import InputError, described
from cd_lightning.llm.weights.placement import Places, offloads

CONFIG = "adapter_config.json"
_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
# An adapter's weights are named by their paths in the model with its head, so that class is needed.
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
            model_class = (config.get("auto_mapping") or {}).get("base_model_class")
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
        model_class = model_class or _AUTO_CLASSES.get(config.get("task_type"), "AutoModel")
        return cls(folder, [folder / CONFIG, weights], base, config.get("revision"), model_class)

    def apply_to(self, model: Any, tower: Any, offload_folder: Path | None = None) -> Any:
        """Wraps `model` with the adapter. Each weight of it that affects `tower` must load.

        A model whose `hf_device_map` offloads must still be whole on the CPU, and is spread here.
        """
        import peft  # Slow to import.

        folder = str(self.folder)
        # PEFT would replace a map that offloads by one of its own, and copy the weights' files.
        places = vars(model).pop("hf_device_map", None)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # PEFT only warns of the mismatches refused below.
            wrapper = peft.PeftModel.from_pretrained(
                model, folder, ignore_mismatched_sizes=True, torch_device="cpu"
            )
            loaded = peft.get_peft_model_state_dict(wrapper, save_embedding_layers=False)
        saved = peft.load_peft_weights(folder, device="cpu")
        modules = dict(wrapper.named_modules())
        tower_modules = set(tower.modules())
        present = wrapper.state_dict() | loaded

        def is_in_head(key: str) -> bool:
            """Whether a weight's module neither lies in the tower nor contains it."""
            while key not in modules:
                key = key.rpartition(".")[0]
            return tower_modules.isdisjoint(modules[key].modules())

        for key in sorted(saved.keys() | loaded.keys()):
            fits = key in saved and key in present and saved[key].shape == present[key].shape
            if not fits and not is_in_head(key):
                raise InputError(
                    f"The adapter in {folder} does not fit {self.base}, at {key}. Merge it into "
                    "its model with merge_and_unload(), save that, and pass it as --data.llm."
                )
        if offloads(places):
            _spread(wrapper, model, places, offload_folder)
        elif places is not None:
            model.hf_device_map = places
        return wrapper.eval().requires_grad_(False)


def _spread(wrapper: Any, model: Any, places: Places, offload_folder: Path | None) -> None:
    """Moves a model with its adapter from the CPU to the places of a device map."""
    import accelerate
    from peft.tuners.tuners_utils import BaseTunerLayer

    # Some adapters, such as DoRA, read the weights beneath them, so both are fetched together.
    adapted = {type(each).__name__ for each in model.modules() if isinstance(each, BaseTunerLayer)}
    accelerate.dispatch_model(
        model,
        places,
        offload_dir=offload_folder,
        skip_keys=model._skip_keys_device_placement,
        preload_module_classes=list(adapted),
    )
    if hasattr(wrapper, "prompt_encoder"):  # Its virtual tokens are joined to the embeddings.
        embeddings = model.get_input_embeddings()
        wrapper.prompt_encoder.to(embeddings(torch.zeros(1, dtype=torch.long)).device)
