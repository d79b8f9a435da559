import copy
import random

import pytest
import torch
import transformers

from cd_lightning.config.errors import InputError
from cd_lightning.data.template import parse_template
from cd_lightning.llm.drafts import ChatTemplate
from cd_lightning.llm.prompts import PromptTokenizer
from cd_lightning.llm.special_tokens import SpecialTokens
from tests import tiny

CHAT = "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content }}{% endfor %}"
CHAT += "{% if add_generation_prompt %} [assistant]{% endif %}"
WORDS = ["The", " city", " of", " Paris", " ", ".", "\n", "é", "模型", "🙂", "{text}", "xq"]


def prompter(template="{text}", chat=None, max_tokens=None, config=None, tokenizer=None):
    tokenizer = copy.deepcopy(tokenizer or tiny.tokenizer())
    tokenizer.chat_template = chat
    parsed = parse_template(template, ["a", "b"])
    special = SpecialTokens(tokenizer, "standard", causal=True, chat=bool(chat))
    chat = chat and ChatTemplate(tokenizer, for_conversations=False)
    made = PromptTokenizer(tokenizer, config or tiny.config(), parsed, chat, special, max_tokens)
    return lambda texts: made([(each,) if isinstance(each, str) else each for each in texts])


def test_a_chat_has_one_bos_and_ends_where_the_answer_starts():
    (ids,) = prompter("Q: {text}", CHAT)(["Paris"]).ids
    assert tiny.tokenizer().decode(ids) == "<bos>[user] Q: Paris [assistant]"
    assert tiny.tokenizer()("<bos>")["input_ids"] == [1, 1]  # The fault that is avoided.


def test_a_chat_does_not_change_with_the_date():
    dates = "{{ strftime_now('%Y-%m-%d') + strftime_now(', %d %b %Y') }}"
    chat = "  {% if strftime_now is defined %}" + dates + "{% endif %}" + CHAT
    (ids,) = prompter(chat=chat)(["Paris"]).ids
    assert tiny.tokenizer().decode(ids).startswith("2024-07-26, 26 Jul 2024<bos>")


@pytest.mark.parametrize(
    ("chat", "message"),
    [
        ("{{ raise_exception('needs a system turn') }}", "template failed: .*needs a system turn"),
        ("{% for part in messages[0].content %}{{ part.text }}{% endfor %}.", "drops or changes"),
    ],
)
def test_a_chat_template_that_cannot_take_the_prompt_is_refused(chat, message):
    with pytest.raises(InputError, match=message):
        prompter(chat=chat)(["Paris"])


@pytest.mark.parametrize("chat", [None, CHAT])
@pytest.mark.parametrize("template", ["{text}", "Is {text}? Say:", "{text} or {text}."])
@pytest.mark.parametrize("fast", [True, False])
def test_only_the_text_is_cut_and_no_more_than_it_takes(template, chat, fast):
    tokenizer = tiny.tokenizer() if fast else transformers.ByT5Tokenizer(bos_token="<unk>")
    rng = random.Random(0)
    limit = 60
    texts = ["".join(rng.choices(WORDS, k=rng.randint(1, 60))) for _ in range(300)]
    whole = prompter(template, chat, tokenizer=tokenizer)
    cut = prompter(template, chat, limit, tokenizer=tokenizer)(texts)
    too_long = [len(ids) > limit for ids in whole(texts).ids]
    assert 0 < cut.n_cut == sum(too_long) < len(texts)
    assert {notice.code for notice in cut.notices} - {"appended_eos"} == {"truncated"}
    assert cut.ids == whole(cut.texts).ids
    for text, (kept,), ids, long in zip(texts, cut.texts, cut.ids, too_long, strict=True):
        assert text.startswith(kept)
        if long:
            slack = 8 if fast else 25
            assert limit - slack <= len(ids) <= limit
        else:
            assert kept == text


def test_of_several_fields_the_longest_are_cut_to_one_length():
    cut = prompter("{a}|{b}?", max_tokens=23)([("~" * 50, "^" * 4), ("~" * 50, "^" * 30)])
    assert cut.texts == [("~" * 16, "^" * 4), ("~" * 10, "^" * 10)]
    assert list(map(len, cut.ids)) == [23, 23]


@pytest.mark.parametrize(("family", "context"), [("gpt2", 20), ("bert", 20), ("roberta", 18)])
def test_the_default_limit_is_the_longest_prompt_that_a_table_of_positions_takes(family, context):
    model = tiny.model(family, max_position_embeddings=20)
    (ids,) = prompter(config=model.config)(["xq" * 30]).ids
    assert len(ids) == context
    model(torch.full([1, context], 5))
    with pytest.raises((IndexError, RuntimeError)):
        model(torch.full([1, context + 1], 5))
    with pytest.raises(InputError, match=f"only {context} positions"):
        prompter(config=model.config, max_tokens=context + 1)


def test_rotary_positions_go_past_the_context_only_on_request_and_with_a_warning():
    config = tiny.config(max_position_embeddings=20)
    assert len(prompter(config=config)(["xq" * 30]).ids[0]) == 20
    (notice,) = prompter(config=config, max_tokens=100)(["xq" * 30]).notices
    assert notice.code == "beyond_context"


def test_another_models_tokenizer_is_refused():
    with pytest.raises(InputError, match="does not belong to the model"):
        prompter(config=tiny.config(vocab_size=100))(["The city of Paris"])
