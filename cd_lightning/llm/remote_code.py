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
    """Refuses a model with untrusted code, if it cannot run without it or might run differently.

    transformers has adopted the code of many such models. If it has a class of the same name, or if
    the user declined the code explicitly, the model runs with a notice.
    """
    if source.trust_remote_code:
        return []
    reference = _class_reference(source)
    if reference is None:
        return []
    advice = "If you have read it and trust it, pass --data.trust_remote_code true."
    model_type = source.config().get("model_type", "")
    if model_type not in CONFIG_MAPPING:
        raise InputError(f"{source.name} needs Python code of its own to run. {advice}")
    if not was_declined and reference.rpartition(".")[2] not in _class_names(model_type):
        raise InputError(
            f"{source.name} comes with Python code of its own, and may be another model without. "
            f"{advice} To run it as transformers' {model_type}, pass "
            "--data.trust_remote_code false."
        )
    message = (
        f"{source.name} comes with Python code of its own, which was not run. It ran as "
        f"transformers' {model_type}, which may differ. {advice}"
    )
    return [Notice("own_code_unused", message)]


def own_class(source: Source) -> Any:
    """The model class from the model's own code, or None if it has none or is not trusted."""
    reference = _class_reference(source) if source.trust_remote_code else None
    if reference is None:
        return None
    # Code in another repository, written "owner/name--module.Class", has commits of its own.
    return dynamic_module_utils.get_class_from_dynamic_module(
        reference,
        source.address,
        revision=None if "--" in reference else source.commit,
        local_files_only=source.offline and source.commit is not None,
    )


def needs_untrusted_code(source: Source, part: str) -> bool:
    """Whether `part`, the tokenizer or the configuration, names code that is not trusted."""
    file = {"tokenizer": "tokenizer_config.json", "configuration": "config.json"}.get(part)
    with suppress(OSError, ValueError):
        if file and not source.trust_remote_code:
            return "auto_map" in json.loads((source.folder / file).read_bytes())
    return False


def code_files(*classes: Any) -> list[Path]:
    """The files that define these classes, and the files that those import relatively."""
    files = set()
    for each in classes:
        source_file = inspect.getfile(each)
        files.add(Path(source_file))
        files.update(map(Path, dynamic_module_utils.get_relative_import_files(source_file)))
    # Of two with one name, the folder decides. A set's own order would differ between processes.
    return sorted(files, key=lambda path: (path.name, path))


def _class_names(model_type: str) -> set[object]:
    """The names of transformers' own classes for a type of model."""
    mappings = (
        modeling_auto.MODEL_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    )
    return {names.get(model_type) for names in mappings}


def _class_reference(source: Source) -> str | None:
    """The model class that config.json names in its own code, such as "modeling.MyModel"."""
    listed = source.config().get("auto_map") or {}
    return next((listed[name] for name in _AUTO_CLASSES if name in listed), None)
