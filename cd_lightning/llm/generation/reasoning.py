"""Tells a reasoning model's thoughts from its answer, by the marks that it puts around them."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from cd_lightning.config.errors import InputError
from cd_lightning.llm.token_ids import TokenIds

_THOUGHT = r"(?i:(?:\w+[:_])?(?:think|thinking|thoughts?|reasoning))"
# Each family's mark that opens its reasoning, and the one that closes it.
_MARKS = {
    rf"<{_THOUGHT}>": rf"</{_THOUGHT}>",  # DeepSeek, Qwen, GLM, EXAONE, Seed and most others.
    r"\[THINK\]": r"\[/THINK\]",  # Magistral.
    "◁think▷": "◁/think▷",  # Kimi.
    r"<\|channel>": r"<channel\|>",  # Gemma 4.
    r"<\|channel\|>(?!final)": r"<\|channel\|>final",  # gpt-oss.
    rf"<\|(?i:start|begin_of)_{_THOUGHT}\|>": rf"<\|(?i:end|end_of)_{_THOUGHT}\|>",  # Command.
    r"<\|inner_prefix\|>": r"<\|inner_suffix\|>",  # Apertus.
    "<unused94>": "<unused95>",  # MedGemma.
    "Here is my thought process:": "Here is my response:",  # Granite 3.2.
}
_OPENING = re.compile("|".join(_MARKS))
_CLOSING = re.compile("|".join(_MARKS.values()))
_END_OF_PROMPT = slice(-40, None)  # A prompt that goes on with the reasoning is the user's choice.


def ends_in_reasoning(text: str) -> bool:
    """Whether a text has opened its reasoning, and not closed it."""
    return bool(_OPENING.search(_CLOSING.split(text)[-1]))


def check_answers_at_once(
    tokenizer: Any,
    prompts: Sequence[TokenIds],
    next_tokens: Sequence[int],
    other_way: str = "write a closed <think></think> into --data.template",
    checked: slice = _END_OF_PROMPT,
) -> None:
    """Refuses to score answers where the LLM opens its reasoning, in the `checked` characters."""
    for prompt, token in zip(prompts, next_tokens, strict=True):
        if ends_in_reasoning(tokenizer.decode([*prompt, token])[checked]):
            raise InputError(
                "After these prompts the LLM begins to reason, so what is scored there is not its "
                "answer. Turn that off, as with --data.chat_arguments "
                f"'{{enable_thinking: false}}', or {other_way}."
            )


def after_reasoning(response: str, special: Iterable[str] = (), is_opened: bool = False) -> str:
    """The part of a response that follows its reasoning. It is empty if that never ends.

    Unknown marks are told by their form, `<|name|>`, or by being among the `special` tokens. The
    last stretch of text between them counts. `is_opened` says that the prompt ends in reasoning.
    """
    *thoughts, rest = _CLOSING.split(response)
    if is_opened and not thoughts:
        return ""
    marks = "|".join([r"<\|\w+\|>", *map(re.escape, special)])
    stretches = re.split(marks, _OPENING.split(rest)[0])
    return next(filter(None, map(str.strip, reversed(stretches))), "")
