"""`--config`: the shipped configs by name, and all configs ahead of the flags."""

import os
import re
from itertools import islice
from pathlib import Path

from cd_lightning.base.errors import InputError

_PACKAGE = Path(__file__).parent.parent


def shipped() -> dict[str, Path]:
    """A wheel has them inside the package, and a checkout beside it."""
    inside = _PACKAGE / "configs"
    folder = inside if inside.is_dir() else _PACKAGE.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def find_config(given: str) -> str:
    """A file of the user's wins. `configs/NAME.yaml` works outside a checkout too."""
    named = re.fullmatch(r"(?:configs/)?([\w-]+)(?:\.yaml)?", given)
    if os.path.isfile(given) or named is None:
        return given
    if named[1] not in shipped():
        raise InputError(
            f"There is no config {given}. --config takes a file, or one of: {', '.join(shipped())}."
        )
    return str(shipped()[named[1]])


def configs_first(args: list[str]) -> list[str]:
    """Moves a subcommand's configs ahead of its flags, which would otherwise lose to them."""
    configs, flags = [], []
    rest = iter(args)
    for arg in rest:
        if arg in ("-c", "--config"):
            configs += [arg, *map(find_config, islice(rest, 1))]
        elif arg.startswith(("-c=", "--config=")):
            configs += ["--config", find_config(arg.partition("=")[2])]
        else:
            flags.append(arg)
    return configs + flags
