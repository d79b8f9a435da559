"""A trace in at most four sentences, which name only effects that are large and certain enough."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np

from cd_lightning.config.wording import capitalized
from cd_lightning.experiments.trace.route import NOTABLE, USED, Effect, Head, Route
from cd_lightning.stats.arrays import Flags

PART_WORDS = {"attention": "attention", "mlp": "MLP block"}
MOST_MINOR_SPANS = 3
_AROUND_DIFFERENCE = {
    "difference": "the differing tokens",
    "after": "the tokens after the difference",
}


def route_in_words(
    route: Route, names: Sequence[str], ends_prompt: Sequence[bool], twins_are_drawn: bool
) -> str:
    """The sentence of a trace.

    Args:
        names: The spans', of which the last is the last token.
        ends_prompt: For each span, whether it holds the last token.
    """
    if route.lack is not None:
        return (
            "The model does not significantly prefer a prompt's own answer to that of its twin, a "
            "similar prompt with another answer, so no effect is given."
        )
    phrases = _AROUND_DIFFERENCE if "difference" in names else {}  # Else `after` is a user's field.
    places = [*(phrases.get(name) or _place(name) for name in names[:-1]), "the last token"]
    twin = "a twin prompt (one with another answer)"
    if twins_are_drawn:
        twin = "a prompt with another label (which may differ in much else)"
    spans = _span_effects(route.spans, places, ends_prompt)
    sentences = [f"Patching the residual stream from {twin} {spans}."]
    if route.parts:
        clauses = [
            _part_effects(name, own, places, ends_prompt) for name, own in route.parts.items()
        ]
        sentences.append(f"{capitalized(', and '.join(clauses))}.")
    if route.heads:
        sentences.append(_head_sentence(route))
    if knockout := route.knockout:
        first, *others = knockout.heads
        heads = (
            f"the {len(knockout.heads)} heads with a positive effect"
            if others
            else head_name(first)
        )
        left = _share(knockout.left, knockout.left_interval)
        sentences.append(
            f"Mean-ablating {heads} leaves {left} of the logit difference between the right "
            "answer and the twin's."
        )
    return " ".join(sentences)


def head_name(head: Head) -> str:
    layer, number = head
    return f"L{layer}H{number}"


def _own_layers(effects: Sequence[Effect], ends_prompt: Sequence[bool]) -> list[Flags]:
    """Where each span counts. One that holds the last token counts only for what it adds to it."""
    last = effects[-1]
    return [
        (np.abs(effect.curve.array - last.curve.array) >= NOTABLE) | (effect is last or not at_end)
        for effect, at_end in zip(effects, ends_prompt, strict=True)
    ]


def _span_effects(spans: Sequence[Effect], places: list[str], ends_prompt: Sequence[bool]) -> str:
    """What patches of the spans reproduce, with one range of layers for each."""
    main = {}
    minor = {}
    for place, effect, counts in zip(places, spans, _own_layers(spans, ends_prompt), strict=True):
        values = np.where(counts, effect.curve.array, 0)
        layer = int(np.abs(values).argmax())
        if (used := counts & effect.used).any():
            layers = _longest_run(used)
            main[f"at {place} {_in_layers(layers)}"] = layers.start
        elif values.max() >= USED:
            layer = int(values.argmax())
            share = _share(values[layer], effect.curve.interval_at(layer))
            minor[f"an uncertain {share} at {place} in layer {layer}"] = values[layer]
        elif effect.notable[layer]:
            minor[f"{values[layer]:.0%} at {place} in layer {layer}"] = abs(values[layer])
    change = f"{USED:.0%} of the change in logit difference"
    words = f"nowhere clearly reproduces {change}"
    if main:
        in_order = sorted(main, key=main.__getitem__)
        words = f"reproduces at least {change} when done {_joined(in_order, ', and ')}"
    if minor:
        largest = sorted(minor, key=minor.__getitem__, reverse=True)[:MOST_MINOR_SPANS]
        words += f"; it reaches {_joined(largest, ', and ')}"
    return words


def _part_effects(
    part: str, effects: Sequence[Effect], places: list[str], ends_prompt: Sequence[bool]
) -> str:
    """A part's largest effect, however uncertain, and its largest clear one at another span."""
    peaks = []
    own_layers = _own_layers(effects, ends_prompt)
    for place, effect, counts in zip(places, effects, own_layers, strict=True):
        values = np.where(counts, effect.curve.array, 0)
        layer = int(values.argmax())
        if values[layer] >= NOTABLE:
            peaks.append((values[layer], effect.notable[layer], f"at {place} (layer {layer})"))
    patch = f"patching only one layer's {PART_WORDS[part]}"
    if not peaks:
        return f"{patch} reproduces at most {_most(effects):z.0%}"
    (size, is_clear, where), *others = sorted(peaks, reverse=True)
    named = [f"{'' if is_clear else 'an uncertain '}{size:.0%} {where}"]
    named += [f"{size:.0%} {where}" for size, is_clear, where in others if is_clear][:1]
    return f"{patch} reproduces {' and '.join(named)}"


def _head_sentence(route: Route) -> str:
    helping = route.helping_heads
    opposing = route.opposing_heads
    if route.together is not None:
        share = _share(route.together.array[0], route.together.interval_at(0))
        words = f"patching the attention heads {_heads(helping)} together reproduces {share}"
    elif helping:
        ((layer, number),) = helping
        curve = route.heads[number].curve
        share = _share(curve.array[layer], curve.interval_at(layer))
        words = f"patching the attention head {_heads(helping)} reproduces {share}"
    else:
        most = _most(route.heads)
        words = f"no single attention head reproduces more than {most:z.0%}"
        if most >= NOTABLE:
            words += ", which these pairs cannot tell from chance"
    if opposing:
        words += f", while {_heads(opposing)} {'push' if opposing[1:] else 'pushes'} the other way"
    return f"At the last token, {words}."


def _most(effects: Sequence[Effect]) -> float:
    return max(each.curve.top or 0 for each in effects)


def _share(value: float, interval: list[float] | None) -> str:
    low, high = interval or (value, value)
    return f"{value:z.0%} (95% interval {low:z.0%} to {high:z.0%})"


def _heads(heads: Sequence[Head]) -> str:
    return _joined(list(map(head_name, heads)), " and ")


def _longest_run(flags: Flags) -> range:
    runs = (list(run) for is_set, run in groupby(range(len(flags)), flags.__getitem__) if is_set)
    longest = max(runs, key=len)
    return range(longest[0], longest[-1] + 1)


def _in_layers(layers: range) -> str:
    return f"in layers {layers[0]} to {layers[-1]}" if layers[1:] else f"in layer {layers[0]}"


def _place(name: str) -> str:
    """A span in words that can follow "at". A stretch of fixed text has its own quotes."""
    if name[0] == "(":
        return f"the {name.strip('()')}"
    return name if name[0] == '"' else f'the span "{name}"'


def _joined(parts: Sequence[str], last_joint: str) -> str:
    *others, last = parts
    return f"{', '.join(others)}{last_joint}{last}" if others else last
