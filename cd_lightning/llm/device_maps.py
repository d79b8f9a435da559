"""Device maps: which of a model's modules go to which GPU, and which wait on the CPU or the disk.

The weights of a module that waits are *offloaded*: they are fetched for each forward pass.
"""

from typing import Any

from cd_lightning.config.errors import InputError

Places = dict[str, int | str]
"""A device, or "disk", by the name of a module."""


def offloads(device_map: object) -> bool:
    """Whether a mapping offloads any weights. A name, such as auto, is not known to."""
    if not isinstance(device_map, dict):
        return False
    places = set(map(str, device_map.values()))
    return "disk" in places or ("cpu" in places and len(places) > 1)


def for_model(places: Places, skeleton: Any) -> Places:
    """A user's mapping, in the names of the model that will be loaded.

    A mapping may name the modules of the model without its head. The head then goes with the
    embeddings, whose weights it may share. One that leaves out any other weights is refused, since
    transformers would silently keep those on the CPU.
    """
    if not _left_out(places, skeleton):
        return places
    body = skeleton.base_model
    if left_out := _left_out(places, body):
        raise InputError(
            f"--data.device_map gives no device to {left_out[0]}. Name the modules of the model "
            f"without its head: {', '.join(name for name, _ in body.named_children())}."
        )
    names = {module: name for name, module in body.named_modules()}
    embeddings = f"{names[body.get_input_embeddings()]}."
    of_embeddings = max((name for name in places if embeddings.startswith(f"{name}.")), key=len)
    prefix = skeleton.base_model_prefix
    whole = {f"{prefix}.{name}": place for name, place in places.items()}
    for weight in _left_out(whole, skeleton, with_shared=True):
        whole[weight.partition(".")[0]] = places[of_embeddings]
    return whole


def _left_out(places: Places, model: Any, with_shared: bool = False) -> list[str]:
    """The names of the model's weights that have no place, or `with_shared` all their names."""
    if "" in places:
        return []
    prefixes = tuple(f"{name}." for name in places)
    weights = (name for name, _ in model.named_parameters(remove_duplicate=not with_shared))
    return [name for name in weights if not f"{name}.".startswith(prefixes)]
