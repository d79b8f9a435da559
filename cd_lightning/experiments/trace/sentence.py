"""A trace in a few sentences, which name only effects that are large and certain enough."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np

from cd_lightning.experiments.trace.route import NOTABLE, Effect, Route
from cd_lightning.stats.arrays import Flags
from cd_lightning.stats.curve import Curve

USED = 0.5  # The effect from which the LLM counts as taking the concept from a span.
MOST_OF_SHIFT = 0.8
_CAVEAT = "A patch shows what is enough to change the answer, not what is needed"
_DRAWN = "Twins were drawn at random, so the effects take in all else that differs between them."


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
            "The LLM's answers do not significantly follow the labels, so no effect is given. "
            "Probes show only where the labels can be read."
        )
    sentences = _span_sentences(route, names, ends_prompt)
    # After the last layer, the last token is all that the answers' first token is read from.
    if (share := route.spans[-1].curve.array[-1]) < MOST_OF_SHIFT:
        sentences.append(
            f"Only {share:z.2f} of the shift is in the answers' first token, and their later "
            "tokens can get the rest without the prompt's last token."
        )
    if route.heads:
        sentences += [_head_sentence(route), f"{_CAVEAT}, and heads may stand in for each other."]
    else:
        sentences += ["The LLM's heads were not found.", f"{_CAVEAT}."]
    if twins_are_drawn:
        sentences.append(_DRAWN)
    return " ".join(sentences)


def _span_sentences(route: Route, names: Sequence[str], ends_prompt: Sequence[bool]) -> list[str]:
    last_token = route.spans[-1]
    main = []
    minor = []
    for name, effect, is_at_end in zip(names, route.spans, ends_prompt, strict=True):
        values = effect.curve.array
        counts = np.ones(len(values), dtype=bool)
        words = "the last token" if effect is last_token else _quoted(name)
        if is_at_end and effect is not last_token:  # It counts only for what it adds to that token.
            counts = np.abs(values - last_token.curve.array) >= NOTABLE
        notable = counts & effect.notable
        used = notable & (values >= USED)
        if used.any():
            where = _layers(used)
            # Otherwise a layer that is only uncertain would read as one without an effect.
            if (unsure := counts & ~notable & (values >= USED)).any():
                where += f" (and less surely {_layers(unsure)})"
            main.append((used.argmax(), f"from {words} {where}"))
        elif (notable & (values > 0)).any():
            minor.append(_in_part(words, effect, notable & (values > 0), "carries"))
        if (notable & (values < 0)).any():
            minor.append(_in_part(words, effect, notable & (values < 0), "works against it with"))
    sentences = ["No span's patch clearly moves the answer halfway."]
    if any((effect.curve.array >= USED).any() for effect in route.spans):
        sentences = ["These rows cannot tell from which span the model takes it."]
    if main:
        in_order = [words for _, words in sorted(main, key=lambda each: each[0])]
        sentences = [f"The model takes it {_joined(in_order, ', and ')}."]
    if minor:
        sentences.append(f"Besides, {'; '.join(minor)}.")
    return sentences


def _in_part(words: str, effect: Effect, layers: Flags, verb: str) -> str:
    size = np.abs(effect.curve.array[layers]).max()
    return f"{words} {verb} as much as {size:.2f} {_layers(layers)}"


def _head_sentence(route: Route) -> str:
    helping = route.helping_heads
    opposing = route.opposing_heads
    if route.together is not None:
        size = _with_interval(route.together, 0)
        sentence = f"Heads {_heads(helping)} together bring {size} of it to the last token"
    elif helping:
        ((layer, number),) = helping
        size = _with_interval(route.heads[number].curve, layer)
        sentence = f"Head {_heads(helping)} brings {size} of it to the last token"
    else:
        sentence = "No single head clearly brings a tenth of it to the last token"
    if opposing:
        verb = "works" if len(opposing) == 1 else "work"
        sentence += f", and {_heads(opposing)} {verb} against {'them' if helping[1:] else 'it'}"
    return f"{sentence}."


def _with_interval(curve: Curve, layer: int) -> str:
    value = curve.array[layer]
    low, high = curve.interval_at(layer) or (value, value)
    return f"{value:.2f} (95% interval {low:.2f} to {high:.2f})"


def _heads(heads: Sequence[tuple[int, int]]) -> str:
    return _joined([f"{layer}.{number}" for layer, number in heads], " and ")


def _layers(flags: Flags) -> str:
    """Where flags are set, such as "up to layer 7" or "at layers 2 to 4"."""
    stretches = []
    for is_set, run in groupby(range(len(flags)), flags.__getitem__):
        first, *others = run
        last = others[-1] if others else first
        if not is_set:
            continue
        if not others:
            stretches.append(f"at layer {first}")
        elif first == 0:
            stretches.append("at every layer" if last == len(flags) - 1 else f"up to layer {last}")
        elif last == len(flags) - 1:
            stretches.append(f"from layer {first}")
        else:
            stretches.append(f"at layers {first} to {last}")
    return _joined(stretches, " and ")


def _quoted(name: str) -> str:
    """A field's name in backticks. A stretch of fixed text has its own quotes or brackets."""
    return name if name[0] in '"(' else f"`{name}`"


def _joined(parts: Sequence[str], last_joint: str) -> str:
    *others, last = parts
    return f"{', '.join(others)}{last_joint}{last}" if others else last
