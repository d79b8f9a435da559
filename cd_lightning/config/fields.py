"""How a setting is declared, and what follows from that: its flag, its checks and its uses."""

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import Field, field, fields
from enum import Flag, auto
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin

from cd_lightning.config.errors import InputError
from cd_lightning.config.wording import suggestion

Record = TypeVar("Record")
Init = TypeVar("Init", bound=Callable[..., None])
Parser = Callable[[str, Any], Any]
"""From a flag's name and a given value to the checked value."""


class Tag(Flag):
    """What a setting changes. Each has one role, and any of the traits."""

    # The roles.
    STATES = auto()  # Changes the hidden states, so `test` and `predict` keep the run's value.
    ROWS = auto()  # Chooses or labels the rows. `test` inherits it on the run's own dataset.
    PROBES = auto()  # Changes the probes or their statistics.
    MACHINE = auto()  # Changes no result, so it is never recorded, inherited or compared.

    # The traits.
    LOADING = auto()  # Decides the weights in memory, which a sweep's runs share.
    READ = auto()  # Says where a prompt is read. One pass serves runs that differ only in these.
    PORTABLE = auto()  # May differ in `test` and `predict`, with a warning.
    NAME = auto()  # Is never compared, since a fingerprint covers what it names.
    SPLIT = auto()  # Divides the rows, so `predict` has no use for it.


def setting(
    default: object,
    tags: Tag,
    help: str,
    *,
    accepts: object = None,
    parse: Parser | None = None,
    departure: str | None = "{name} {value}",
    usual: object = None,
) -> Any:
    """A dataclass field that is a flag, a keyword and an entry of a run's settings.

    Args:
        accepts: The type of the flag, if it is not that of the checked value.
        parse: Checks a given value, in place of the checks that follow from the type.
        departure: The template by which a report names a value of the states or the probes that is
            not the default. None if the value depends on the LLM or the dataset, or changes no
            curve.
        usual: What a default of None resolves to in the paper's method. A report does not name it.
    """
    metadata = {
        "tags": tags,
        "help": help,
        "accepts": accepts,
        "parse": parse,
        "departure": departure,
        "usual": usual,
    }
    return field(default=default, metadata=metadata)


def tagged(kind: Any, tags: Tag, but: Tag | None = None) -> list[Field[Any]]:
    """The settings of a class or an instance that have any of `tags`, and none of `but`."""
    having = (each for each in fields(kind) if each.metadata["tags"] & tags)
    return [each for each in having if not (but and each.metadata["tags"] & but)]


def names(kind: Any, tags: Tag, but: Tag | None = None) -> list[str]:
    """The names of the settings that have any of `tags`, and none of `but`."""
    return [each.name for each in tagged(kind, tags, but)]


def values(settings: Any, tags: Tag, but: Tag | None = None) -> dict[str, Any]:
    """By name, the values of the settings that have any of `tags`, and none of `but`."""
    return {name: getattr(settings, name) for name in names(settings, tags, but)}


def non_default(settings: Any, tags: Tag) -> dict[str, Any]:
    """Like `values`, but without the settings that are at their defaults."""
    found = ((each, getattr(settings, each.name)) for each in tagged(settings, tags))
    return {each.name: value for each, value in found if value != each.default}


def settings_from(kind: type[Record], *sources: object, **changes: Any) -> Record:
    """Builds settings of `kind` from the sources' fields of the same names. Later sources win."""
    given: dict[str, Any] = {}
    for source in sources:
        given |= vars(source)
    given |= changes
    return kind(**{each.name: given[each.name] for each in fields(kind)})  # type: ignore[arg-type]


def differences(first: Mapping[str, object], second: Mapping[str, object]) -> list[str]:
    """The keys of `first` that have another value in `second`."""
    return [name for name in first if first[name] != second[name]]


def check_fields(settings: Any, group: str) -> None:
    """Replaces each setting's value by its checked one.

    The command line checks types, but a caller in Python can pass anything.
    """
    for each in fields(settings):
        value = getattr(settings, each.name)
        if value is None and each.default is None:
            continue
        flag = f"--{group}.{each.name}"
        parse = each.metadata["parse"]
        checked = parse(flag, value) if parse else _conformed(flag, value, _accepted_type(each))
        object.__setattr__(settings, each.name, checked)


def takes_flags(kind: Any) -> Callable[[Init], Init]:
    """Shows the `**flags` of an `__init__` as the settings of `kind`, in `help` and `--help`.

    The method's own docstring must be a list of `Args`, if it has one.
    """

    def decorate(init: Init) -> Init:
        own = dict(inspect.signature(init).parameters)
        del own["flags"]
        flags = {each.name: own.pop(each.name, _keyword(each)) for each in fields(kind)}
        parameters = [own.pop("self"), *flags.values(), *own.values()]
        vars(init)["__signature__"] = inspect.Signature(parameters)
        init.__annotations__ = {each.name: each.annotation for each in parameters[1:]}
        helps = (f"    {each.name}: {each.metadata['help']}" for each in fields(kind))
        others = inspect.cleandoc(init.__doc__ or "").splitlines()[1:]
        init.__doc__ = "\n".join([str(kind.__doc__), "", "Args:", *helps, *others])
        return init

    return decorate


def _accepted_type(each: Field[Any]) -> Any:
    return each.metadata["accepts"] or each.type


def _keyword(each: Field[Any]) -> inspect.Parameter:
    return inspect.Parameter(
        each.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=each.default,
        annotation=_accepted_type(each),
    )


def _conformed(flag: str, value: Any, kind: Any) -> Any:
    """Converts a value to the type `kind`, or to the first member of a union.

    A notebook's numbers are often NumPy's. For a Literal, the value is only checked.
    """
    members = get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)
    first, *others = (each for each in members if each is not NoneType)
    if get_origin(first) is Literal:
        other_types: list[object] = [get_origin(each) for each in others]
        if value not in get_args(first) and type(value) not in other_types:
            raise InputError(f"{flag} is {value!r}. Pass one of: {', '.join(get_args(first))}.")
        return value
    if first is bool and not isinstance(value, bool):  # "false" would count as yes.
        raise InputError(f"{flag} is {value!r}. Pass True or False.")
    return first(value)


def check_options(function: str, options: Iterable[str], known: Collection[str]) -> None:
    """Refuses a keyword that a function in Python does not have."""
    for name in options:
        if name not in known:
            hint = suggestion(name, known) or f" It takes: {', '.join(sorted(known))}."
            raise InputError(f"{function} has no option {name}.{hint}")
