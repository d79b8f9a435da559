"""What the edits show, in a sentence that claims no more than that."""

from cd_lightning.analysis.effects import Use, UsedPoint
from cd_lightning.config.settings import WHOLE_PROMPT, RecordedSettings
from cd_lightning.config.wording import shown


def use_in_words(use: Use | None, layers: int, settings: RecordedSettings) -> str:
    """Where edits change the LLM's answer. `use` is None if the LLM lacks the behaviour."""
    if use is None:
        return "The LLM's own answers do not follow the labels, so there is no use to explain."
    tokens = edited_tokens(settings)
    first = use.used_from
    last = use.used_until
    if first is None or last is None:
        return (
            f"No edit at {tokens} moves the answer halfway. The LLM may hold the concept at other "
            "tokens, or in another form."
        )
    where = f"from {_layer(first)}"
    if last.layer < layers - 1:
        where += f" until {_layer(last)}"
    if use.within_groups:
        sentence = f"The concept is used {where} at {tokens}"
        elsewhere = "may use it at other tokens"
    else:  # The direction then carries all else that goes along with the labels.
        sentence = f"Swapping the labels' mean difference at {tokens} changes the answer {where}"
        elsewhere = "may do so at other tokens"
    if settings.span == WHOLE_PROMPT and _edits_every_token(settings):
        return f"{sentence}."
    return f"{sentence}; {'earlier' if first.layer else 'later'} layers {elsewhere}."


def edited_tokens(settings: RecordedSettings) -> str:
    """The tokens that a run reads and edits, in words that can follow "at"."""
    tokens = "all tokens" if _edits_every_token(settings) else f"the {settings.pooling} token"
    return tokens if settings.span == WHOLE_PROMPT else f'{tokens} of "{shown(settings.span)}"'


def _edits_every_token(settings: RecordedSettings) -> bool:
    return settings.pooling in ("mean", "max")


def _layer(point: UsedPoint) -> str:
    low, high = point.interval
    return f"layer {point.layer} ({low} to {high})"
