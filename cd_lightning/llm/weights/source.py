"""Finds an LLM's files, in a folder or on the Hugging Face Hub, and says what is wrong if not.

Python code among those files runs only if the user allows it.
"""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from huggingface_hub import (
    errors,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    try_to_load_from_cache,
)
from transformers import CONFIG_MAPPING, dynamic_module_utils
from transformers.models.auto import modeling_auto

from cd_lightning.config.errors import InputError, Notice, described
from cd_lightning.llm.weights import adapters
from cd_lightning.llm.weights.adapters import Adapter

# In the order in which transformers looks for them.
_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_AUTO_CLASSES = (
    "AutoModel",
    "AutoModelForCausalLM",
    "AutoModelForMaskedLM",
    "AutoModelForSeq2SeqLM",
)


@dataclass(frozen=True)
class Source:
    """Where an LLM's files are. With an `adapter`, the other fields describe its base model.

    Attributes:
        folder: The folder that holds config.json.
        commit: The Hub's commit, which pins every later download. None for a local folder.
        offline: Whether to use only those of the Hub's files that are on this machine.
    """

    name: str
    folder: Path
    commit: str | None
    offline: bool
    trust_remote_code: bool = False
    adapter: Adapter | None = None

    @property
    def address(self) -> str:
        """The name or folder to pass to `from_pretrained`, together with `options`."""
        return self.name if self.commit else str(self.folder)

    @property
    def options(self) -> dict[str, Any]:
        return {
            "revision": self.commit,
            "local_files_only": self.offline,
            "trust_remote_code": self.trust_remote_code,
        }

    def config(self) -> dict[str, Any]:
        """The content of config.json. Unlike transformers' loader, this runs no code."""
        try:
            return dict(json.loads((self.folder / "config.json").read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise InputError(
                f"Cannot load the configuration of {self.name}: {described(error)}. "
                "Download or save the model again."
            ) from error

    def weight_files(self) -> list[Path]:
        """The files that transformers will read the weights from, downloaded if need be."""
        named = self.config().get("transformers_weights")
        candidates = [named] if named else _WEIGHT_FILES
        # Local files come first, so that a downloaded model needs no connection.
        for candidate in sorted(candidates, key=lambda file: not (self.folder / file).is_file()):
            path = self._file(candidate)
            if path is None:
                continue
            if not candidate.endswith(".index.json"):
                return [path]
            shards = sorted(set(json.loads(path.read_bytes())["weight_map"].values()))
            if lost := [shard for shard in shards if self._file(shard) is None]:
                raise InputError(f"{self.name} lacks {', '.join(lost)}. Copy or save it again.")
            return [self.folder / shard for shard in shards]
        raise InputError(
            f"{self.name} has no weights: neither model.safetensors nor pytorch_model.bin. "
            "--data.llm takes a model in the format of transformers' save_pretrained."
        )

    def _file(self, file: str) -> Path | None:
        """The path of one of the model's files, downloaded if need be. None if there is none."""
        path = self.folder / file
        if self.commit is not None and not path.is_file():
            with _hub_errors(self.name, self.commit), suppress(errors.RemoteEntryNotFoundError):
                hf_hub_download(
                    self.name, file, revision=self.commit, local_files_only=self.offline
                )
        return path if path.is_file() else None


def find_source(name: str, revision: str | None = None, trust_remote_code: bool = False) -> Source:
    folder = Path(name).expanduser()
    if (folder / adapters.CONFIG).is_file():
        adapter = Adapter.in_folder(folder)
        try:
            base = find_source(adapter.base, revision or adapter.revision, trust_remote_code)
        except InputError as error:
            raise InputError(
                f"{name} holds an adapter for {adapter.base}, by its {adapters.CONFIG}. {error}"
            ) from error
        return replace(base, adapter=adapter)
    if folder.is_dir():
        _check_folder(folder, revision)
        return Source(name, folder, None, False, trust_remote_code)
    if folder.exists() or folder.is_absolute() or name.startswith(".") or name.count("/") > 1:
        raise InputError(
            f"There is no folder {os.path.abspath(folder)}. --data.llm takes the folder that holds "
            "config.json, or a name on the Hugging Face Hub such as HuggingFaceTB/SmolLM2-135M."
        )
    with _hub_errors(name, revision):
        cached_config = try_to_load_from_cache(name, "config.json", revision=revision)
        is_downloaded = isinstance(cached_config, str)
        offline = not _should_ask_hub(
            hf_hub_url(name, "config.json", revision=revision), is_downloaded
        )
        config = hf_hub_download(name, "config.json", revision=revision, local_files_only=offline)
    snapshot = Path(config).parent
    return Source(name, snapshot, snapshot.name, offline, trust_remote_code)


def _should_ask_hub(url: str, is_downloaded: bool) -> bool:
    """Sends the Hub one quick request, to decide whether to use it or to work offline.

    The Hub's client would wait out a rate limit or a missing connection. After an HTTP error, a
    downloaded model is used offline, and any other goes on to the Hub, whose error is reported.
    """
    try:
        get_hf_file_metadata(url, timeout=10)
    except Exception as error:  # The client's versions differ in their HTTP library.
        return isinstance(error, errors.HfHubHTTPError) and not is_downloaded
    return True


def _check_folder(folder: Path, revision: str | None) -> None:
    if revision is not None:
        raise InputError(f"{folder} is a folder, which has no revisions. Drop --data.revision.")
    if not (folder / "config.json").is_file():
        raise InputError(
            f"The folder {folder} has no config.json. "
            "--data.llm takes a folder that save_pretrained wrote."
        )


@contextmanager
def _hub_errors(name: str, revision: str | None) -> Iterator[None]:
    """Turns the errors of the Hub's client into an `InputError` that says what to do."""
    log_in = "log in with `hf auth login`, or set HF_TOKEN"
    try:
        yield
    except errors.GatedRepoError as error:
        raise InputError(
            f"{name} is gated. Accept its terms at https://huggingface.co/{name}, then {log_in}."
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise InputError(
            f'"{name}" is neither a folder nor a model on the Hugging Face Hub. '
            f"Check the spelling of --data.llm. If the model is private, {log_in}."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise InputError(
            f'{name} has no revision "{revision}". --data.revision takes a branch, tag or commit.'
        ) from error
    except errors.RemoteEntryNotFoundError as error:
        raise InputError(
            f"{name} has no config.json. --data.llm takes a model in transformers' format. If it "
            "is an adapter, fetch it with `hf download`, and pass its folder."
        ) from error
    except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError) as error:
        answer = error if isinstance(error, errors.HfHubHTTPError) else error.__cause__
        status = answer.response.status_code if isinstance(answer, errors.HfHubHTTPError) else None
        if status in (401, 403):
            raise InputError(
                f"The Hugging Face Hub refused {name} (HTTP {status}), and did not say why. Check "
                f"the spelling of --data.llm. If the model is gated or private, get access at "
                f"https://huggingface.co/{name}, then {log_in}."
            ) from error
        if status == 404:
            raise InputError(
                f"The Hugging Face Hub has no {name} at revision {revision or 'main'}. "
                "Check the spelling of --data.llm and --data.revision."
            ) from error
        outcome = f"answered HTTP {status}" if status else "cannot be reached"
        raise InputError(
            f"{name} is not on this machine, and the Hugging Face Hub {outcome}. "
            "Check the connection and HF_HUB_OFFLINE, or copy the model here and pass its folder "
            "as --data.llm."
        ) from error
    except OSError as error:
        raise InputError(
            f"Cannot download {name}: {described(error)}. Check the connection, and the room in "
            "the Hub's cache (HF_HOME), and run the same command again."
        ) from error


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
        local_files_only=source.offline,
    )


def needs_untrusted_code(source: Source, part: str) -> bool:
    """Whether `part`, the tokenizer or the configuration, names code that is not trusted."""
    file = {"tokenizer": "tokenizer_config.json", "configuration": "config.json"}.get(part)
    with suppress(OSError, ValueError):
        if file and not source.trust_remote_code:
            return "auto_map" in json.loads((source.folder / file).read_bytes())
    return False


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
