"""Checked settings from flags, with the flags that the experiments add."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any, TypeVar, cast

from cd_lightning.config.errors import InputError
from cd_lightning.config.settings import DataSettings, ProbeSettings, RecordedSettings
from cd_lightning.experiments import experiments
from cd_lightning.tasks import check_known_metric

Kind = TypeVar("Kind", bound=RecordedSettings)


def extended(kind: type[Kind]) -> type[Kind]:
    """A class of settings with the fields and the methods of every experiment's settings."""
    subclass: type[Kind] = _subclass(cast(type, kind))
    return subclass


def data_settings(**flags: Any) -> DataSettings:
    """Checked settings from any `--data.*` flags."""
    return extended(DataSettings)(**flags)


def probe_settings(optimizer: Any = None, **flags: Any) -> ProbeSettings:
    """Checked settings from any `--model.*` flags. They record the name of the `optimizer`."""
    from cd_lightning.probes.optimizers import build_optimizer  # Slow to import.

    settings = ProbeSettings(**flags)
    check_known_metric(settings.metric)
    name = "none"
    if settings.kind.has_loss:
        # A trial, so that a faulty optimizer is refused before the LLM runs.
        stack = settings.kind.stack(1, 1, 1, 1)
        name = type(build_optimizer(stack, optimizer or stack.default_optimizer(1), 1)).__name__
    elif optimizer is not None:
        raise InputError(f"--model.probe {settings.probe} needs no --model.optimizer.")
    return replace(settings, optimizer=name)


@cache
def _subclass(kind: type) -> Any:
    bases = [each.settings for each in experiments() if each.settings]
    # The class has no name that pickle could import, so a copy is made by way of `kind`.
    members = {"__doc__": kind.__doc__, "__reduce__": lambda self: (_blank, (kind,), vars(self))}
    return dataclass(frozen=True, kw_only=True)(type(kind.__name__, (*bases, kind), members))


def _blank(kind: type) -> Any:
    return object.__new__(_subclass(kind))
