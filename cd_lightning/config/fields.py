"""How a setting is declared, and what follows from that: its flag, its checks and its uses."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import Field, field, fields
from enum import Flag, auto
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin

from cd_lightning.config.errors import InputError

Record = TypeVar("Record")
Init = TypeVar("Init", bound=Callable[..., None])
Parser = Callable[[str, Any], Any]
"""From a flag's name and a given value to the checked value."""


class Tag(Flag):
    """What a setting changes. Each has one of the four roles, and any of the traits below them."""

    STATES = auto()  # Is in the cache key, and binds `test` and `predict` to the run's value.
    ROWS = auto()  # Is inherited by `test` on the run's own dataset.
    PROBES = auto()
    MACHINE = auto()  # Changes no result, so it is never recorded, inherited or compared.

    UNKEYED = auto()  # Reaches the cache key through the token ids or the weights' fingerprint.
    PORTABLE = auto()  # May differ in `test` and `predict`, with a warning.
    NAME = auto()  # Is never compared, since a fingerprint covers what it names.
    LOADING = auto()  # Decides the weights in memory, which a sweep's cells share.
    SPLIT = auto()  # Divides the rows, so `predict` and `anchor` have no use for it.
    PROBING = auto()  # Means nothing to `anchor`.


def setting(
    default: object,
    tags: Tag,
    help: str,
    *,
    accepts: object = None,
    parse: Parser | None = None,
    departure: str | None = "{name} {value}",
) -> Any:
    """A dataclass field that is a flag, a keyword and an entry of a run's settings.

    Args:
        accepts: The type of the flag, if it is not that of the checked value.
        parse: Checks a given value, in place of the checks that follow from the type.
        departure: How a report words a value of the states or the probes that is not the default.
            None for one that depends on the LLM or the dataset, or that changes no curve.
    """
    about = {"tags": tags, "help": help, "accepts": accepts, "parse": parse, "departure": departure}
    return field(default=default, metadata=about)


def tagged(kind: Any, tags: Tag, but: Tag | None = None) -> list[Field[Any]]:
    """The settings of a class or an instance that have any of `tags`, and none of `but`."""
    having = (each for each in fields(kind) if each.metadata["tags"] & tags)
    return [each for each in having if not (but and each.metadata["tags"] & but)]


def values(settings: Any, tags: Tag, but: Tag | None = None) -> dict[str, Any]:
    """The values of those settings, by name."""
    return {each.name: getattr(settings, each.name) for each in tagged(settings, tags, but)}


def non_default(settings: Any, tags: Tag, but: Tag | None = None) -> dict[str, Any]:
    """As `values`, less those that are at their defaults."""
    found = ((each, getattr(settings, each.name)) for each in tagged(settings, tags, but))
    return {each.name: value for each, value in found if value != each.default}


def picked(kind: type[Record], *sources: object, **changes: Any) -> Record:
    """Settings of another class, from those of the same names. Later sources win."""
    given = {name: value for source in sources for name, value in vars(source).items()} | changes
    return kind(**{each.name: given[each.name] for each in fields(kind)})  # type: ignore[arg-type]


def differences(first: Mapping[str, object], second: Mapping[str, object]) -> list[str]:
    return [name for name in first if first[name] != second[name]]


def check_fields(settings: Any, group: str) -> None:
    """Replaces each value by its checked one. The command line checks types, but Python not."""
    for each in fields(settings):
        flag, value = f"--{group}.{each.name}", getattr(settings, each.name)
        parse, kind = each.metadata["parse"], each.metadata["accepts"] or each.type
        if value is not None or each.default is not None:
            checked = parse(flag, value) if parse else _conformed(flag, value, kind)
            object.__setattr__(settings, each.name, checked)


def takes_flags(kind: Any) -> Callable[[Init], Init]:
    """Shows the `**flags` of an `__init__` as the settings of `kind`, in `help` and `--help`."""

    def decorate(init: Init) -> Init:
        own = inspect.signature(init).parameters
        flags = [own.get(each.name) or _keyword(each) for each in fields(kind)]
        vars(init)["__signature__"] = inspect.Signature([own["self"], *flags])
        init.__annotations__ = {each.name: each.annotation for each in flags}
        helps = (f"    {each.name}: {each.metadata['help']}" for each in fields(kind))
        init.__doc__ = "\n".join([str(kind.__doc__), "", "Args:", *helps])
        return init

    return decorate


def _keyword(each: Field[Any]) -> inspect.Parameter:
    kind, only = each.metadata["accepts"] or each.type, inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(each.name, only, default=each.default, annotation=kind)


def _conformed(flag: str, value: Any, kind: Any) -> Any:
    """The value as its type's first member: a notebook's numbers are often numpy's."""
    members = get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)
    first, *others = (each for each in members if each is not NoneType)
    if get_origin(first) is Literal:
        if value not in get_args(first) and type(value) not in list[object](
            map(get_origin, others)
        ):
            raise InputError(f"{flag} is {value!r}. Pass one of: {', '.join(get_args(first))}.")
        return value
    if first is bool and not isinstance(value, bool):  # "false" would count as yes.
        raise InputError(f"{flag} is {value!r}. Pass True or False.")
    return first(value)
