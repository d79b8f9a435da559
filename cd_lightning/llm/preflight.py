"""Asks a model without weights for its names and sizes, so that nothing waits for them."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from cd_lightning.base.errors import InputError
from cd_lightning.llm.architecture import site_modules, text_config, text_tower
from cd_lightning.llm.fingerprint import remembered
from cd_lightning.llm.loading import load_skeleton
from cd_lightning.llm.options import DeviceMap
from cd_lightning.llm.source import Source


def site_width(source: Source, config: Any, site: str) -> int:
    """The width that a site's states are expected to have. A wrong name is refused."""
    if site in ("mlp_input", "residual"):
        return _usual_width(config)
    return width_in(text_tower(load_skeleton(source, config), config), site)


def width_in(tower: Any, site: str) -> int:
    module, usual = site_modules(tower, site)[0], _usual_width(tower.config)
    if site in ("mlp_input", "residual"):
        return usual
    return int(getattr(module, "out_features", getattr(module, "nf", usual)))


def parameter_count(source: Source, config: Any, cache_root: Path) -> int | None:
    """Remembered, since a warm run would import the model's code for this alone."""

    def count() -> str:
        return str(text_tower(load_skeleton(source, config), config).num_parameters())

    with suppress(InputError):  # Some models cannot be built without weights.
        return int(remembered(cache_root, ["parameters", source.config()], "[0-9]+", count))
    return None


def _usual_width(config: Any) -> int:
    return int(getattr(text_config(config), "hidden_size", 1))


def check_device_map(source: Source, config: Any, device_map: DeviceMap | None) -> None:
    """transformers passes over a name that it does not know, and leaves the rest on the CPU."""
    if not isinstance(device_map, dict) or "" in device_map:
        return
    skeleton = load_skeleton(source, config)
    prefixes = tuple(f"{name}." for name in device_map)
    weights = (name for name, _ in skeleton.named_parameters())
    if left_out := next((name for name in weights if not f"{name}.".startswith(prefixes)), None):
        raise InputError(
            f"--data.device_map gives no device to {left_out}. Name the modules of the model "
            f"without its head: {', '.join(name for name, _ in skeleton.named_children())}."
        )
