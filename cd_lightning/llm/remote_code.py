"""Models that bring Python code of their own, which runs only if the user allows it."""

import inspect
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING, dynamic_module_utils
from transformers.models.auto import modeling_auto

from cd_lightning.config.errors import InputError, Notice
from cd_lightning.llm.source import Source

_AUTO_CLASSES = (
    "AutoModel",
    "AutoModelForCausalLM",
    "AutoModelForMaskedLM",
    "AutoModelForSeq2SeqLM",
)


def check_consent(source: Source, was_declined: bool) -> list[Notice]:
    """Refuses a model that cannot run without its code, or that may then be another model.

    Transformers has taken over the code of many, and then has a class of the same name.
    """
    if source.trust_remote_code or (reference := _reference(source)) is None:
        return []
    cure = "If you have read it and trust it, pass --data.trust_remote_code true."
    known_as = source.config().get("model_type", "")
    if known_as not in CONFIG_MAPPING:
        raise InputError(f"{source.name} needs Python code of its own to run. {cure}")
    if not was_declined and reference.rpartition(".")[2] not in _class_names(known_as):
        raise InputError(
            f"{source.name} comes with Python code of its own, and may be another model without. "
            f"{cure} To run it as transformers' {known_as}, pass --data.trust_remote_code false."
        )
    message = (
        f"{source.name} comes with Python code of its own, which was not run. It ran as "
        f"transformers' {known_as}, which may differ. {cure}"
    )
    return [Notice("own_code_unused", message)]


def own_class(source: Source) -> Any:
    """The model's own class, if it has one that may run. Otherwise None."""
    reference = _reference(source) if source.trust_remote_code else None
    if reference is None:
        return None
    # Code in another repository, written "owner/name--module.Class", has commits of its own.
    return dynamic_module_utils.get_class_from_dynamic_module(
        reference,
        source.address,
        revision=None if "--" in reference else source.commit,
        local_files_only=source.offline and source.commit is not None,
    )


def is_withheld(source: Source, part: str) -> bool:
    """Whether the tokenizer or the configuration names code of its own that may not run."""
    file = {"tokenizer": "tokenizer_config.json", "configuration": "config.json"}.get(part)
    with suppress(OSError, ValueError):
        if file and not source.trust_remote_code:
            return "auto_map" in json.loads((source.folder / file).read_bytes())
    return False


def code_files(*classes: Any) -> list[Path]:
    """The files that define these classes, and those that they import from beside themselves."""
    homes = [inspect.getfile(each) for each in classes]
    imported = [
        file for home in homes for file in dynamic_module_utils.get_relative_import_files(home)
    ]
    return sorted({Path(file) for file in homes + imported}, key=lambda path: path.name)


def _class_names(model_type: str) -> set[object]:
    """The names of transformers' own classes for a type of model."""
    mappings = (
        modeling_auto.MODEL_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    )
    return {names.get(model_type) for names in mappings}


def _reference(source: Source) -> str | None:
    listed = source.config().get("auto_map") or {}
    return next((listed[name] for name in _AUTO_CLASSES if name in listed), None)
