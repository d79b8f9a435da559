"""The tokens of a span, in templates, chats and conversations, against their characters."""

import copy
import json
import random

import pandas as pd
import pytest

from cd_lightning import InputError, hidden_states
from cd_lightning.store.keys import request_for
from tests import tiny
from tests.oracles import POOLINGS, plain_states, relative_error
from tests.run_folders import plan_of

WORDS = ["The", " city", " of", " Paris", "Oslo", ".", "\n", "é", "模型", "🙂", "xq", " is in"]
CHAT = "{% for m in messages %}<{{ m.role }}>{{ m.content | trim }}</>{% endfor %}"
CHAT += "{% if add_generation_prompt %}<assistant>{% endif %}"
TEMPLATE = "Is{text} like {other}?"


def tokens(prompt, start, stop):
    """A prompt's ids, and the positions of the tokens that hold characters `start` to `stop`."""
    found = tiny.tokenizer()(prompt, return_offsets_mapping=True)
    inside = [at for at, (a, b) in enumerate(found["offset_mapping"]) if a < stop and start < b]
    return found["input_ids"], inside


def chatting(template=CHAT):
    tokenizer = copy.deepcopy(tiny.tokenizer())
    tokenizer.chat_template = template
    return tokenizer


def drawn(seed, count=12):
    """Texts that share prefixes, and whose ends merge with the template into one token."""
    rng = random.Random(seed)
    texts = ("x" + "".join(rng.choices(WORDS, k=rng.randint(1, 3))) + "e" for _ in range(2 * count))
    frame = pd.DataFrame({"text": [next(texts) for _ in range(count)], "other": list(texts)})
    parts = [each[rng.randrange(len(each) - 1) :].strip() for each in frame.text]
    starts = [text.rindex(part) for text, part in zip(frame.text, parts, strict=True)]
    return frame.assign(part=parts, start=starts)


def span_flags(span):
    return {"span": span, "span_start_column": "start" if span == "part" else None}


def expected(model, prompts, places, site, pooling):
    """The plain states of each prompt's span. `places` has the spans' characters."""
    found = [tokens(prompt, *place) for prompt, place in zip(prompts, places, strict=True)]
    ids, spans = zip(*found, strict=True)
    return plain_states(model, ids, site, pooling, spans)


@pytest.mark.parametrize("family", [*tiny.FAMILIES, *tiny.MULTIMODAL])
def test_every_span_and_pooling_equals_plain_hooks(family):
    model = tiny.model(family)
    frame = drawn(len(family), 6)
    prompts = [TEMPLATE.format(**row) for row in frame.to_dict("records")]
    starts = frame.start + TEMPLATE.index("{text}")
    places = {
        "text": [(2, 2 + len(each)) for each in frame.text],
        "other": [
            (len(p) - 1 - len(o), len(p) - 1) for p, o in zip(prompts, frame.other, strict=True)
        ],
        "part": [(at, at + len(part)) for at, part in zip(starts, frame.part, strict=True)],
    }
    flags = {"llm": model, "tokenizer": tiny.tokenizer(), "template": TEMPLATE, "progress": False}
    poolings = random.Random(family).sample(list(POOLINGS), 4)
    for span, pooling in zip([*places, "part"], poolings, strict=True):
        found = hidden_states(frame, pooling=pooling, site="residual", **span_flags(span), **flags)
        plain = expected(model, prompts, places[span], "residual", pooling)
        assert relative_error(found, plain) < 1e-4


@pytest.mark.parametrize("seed", range(4))
def test_under_truncation_and_in_a_chat_a_span_holds_its_own_characters(seed, llama, tmp_path):
    frame = drawn(seed, 60).assign(label=[0, 1] * 30)
    frame["text"] += [" in the city of Paris" * (n % 4) for n in range(60)]
    frame.to_json("a.json", orient="records")
    folder = tiny.save(tmp_path / "llm")
    chatting().save_pretrained(folder)
    is_chat = seed > 1
    flags = {
        "template": f" {TEMPLATE}",
        "chat_template": is_chat,
        "max_tokens": 52 if is_chat else 32,
    }
    for span in ("other", "part"):
        plan = plan_of(llm=folder, dataset="a.json", **span_flags(span), **flags)
        assert plan.n_truncated > 0
        assert plan.rows.n_used + sum(each.count for each in plan.rows.left_out) == 60
        for row, key in plan.keys.items():
            ids, read, _ = request_for(key, plan.settings)
            span_ids = [ids[at] for at in read.positions]
            decode = tiny.tokenizer().decode
            text = frame[span][row]
            assert text in decode(span_ids)
            assert text not in decode(span_ids[1:]) or text not in decode(span_ids[:-1])


def test_rows_without_their_span_are_left_out_and_counted(llama):
    frame = drawn(0, 30).assign(label=[0, 1] * 15)
    frame.loc[:2, "part"] = ["", "Atlantis", "end"]
    frame.loc[2, "text"] += " and so on" * 30 + " end"
    frame.to_json("a.json", orient="records")
    plan = plan_of(llm=llama, dataset="a.json", span="part", max_tokens=40)
    assert [(each.reason, each.first) for each in plan.rows.left_out] == [
        ("whose span is empty or not in the prompt", ["row 1", "row 2"]),
        ("whose span was cut off", ["row 3"]),
    ]
    with pytest.raises(InputError, match="Row 0 is one whose span is empty"):
        hidden_states(frame, llm=llama, span="part", progress=False)
    with pytest.raises(InputError, match="Pass one of: prompt, text, other, part"):
        hidden_states(frame, llm=llama, span="prat")


def turns(*texts):
    roles = ["system", *["user", "assistant"] * 2]
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


TALKS = [turns("Be kind.", "Oslo", " Oslo ", *[f"模型 {n}", "Oslo"][:n]) for n in range(3)]
TALKS += [turns("Be kind.", f"user {n}", "assistant") for n in range(3)]
SHAREGPT = {"system": "system", "user": "human", "assistant": "gpt"}


@pytest.mark.parametrize("role", ["user", "assistant"])
@pytest.mark.parametrize(
    "spell",
    [
        lambda talk: talk,
        json.dumps,
        lambda talk: [{"from": SHAREGPT[m["role"]], "value": m["content"]} for m in talk],
        lambda talk: [m | {"content": [{"type": "text", "text": m["content"]}]} for m in talk],
    ],
)
def test_a_roles_span_is_its_last_turn_in_any_spelling(role, spell, llama):
    prompts = []
    places = []
    for talk in TALKS:
        prompt = "".join(f"<{m['role']}>{m['content'].strip()}</>" for m in talk)
        start = prompt.rindex(f"<{role}>") + len(role) + 2
        if talk[-1]["role"] == "user":
            prompt += "<assistant>"
        prompts.append(prompt)
        places.append((start, prompt.index("</>", start)))
    flags = {"llm": llama, "tokenizer": chatting(), "progress": False}
    rows = {"messages": list(map(spell, TALKS))}
    found = hidden_states(rows, span=role, pooling="mean", **flags)
    plain = expected(tiny.model(), prompts, places, "mlp_input", "mean")
    assert relative_error(found, plain) < 1e-4
    assert relative_error(hidden_states(rows, **flags), tiny.states(prompts)) < 1e-4


def test_a_turn_that_the_chat_template_rewrites_is_read_as_it_went_in(llama, caplog):
    tokenizer = chatting(CHAT.replace("m.content | trim", "m.content.split('</think>')[-1]"))
    talk = turns("Hm.", "Oslo?", "<think>Oslo</think>Peru")
    found = hidden_states([talk], llm=llama, tokenizer=tokenizer, span="assistant", pooling="first")
    prompt = "<system>Hm.</><user>Oslo?</><assistant>Peru</>"
    place = (len(prompt) - 7, len(prompt) - 3)
    plain = expected(tiny.model(), [prompt], [place], "mlp_input", "first")
    assert relative_error(found, plain) < 1e-4
    assert "dropped or changed some turns" in caplog.text


def test_conversations_need_a_chat_template_and_texts(llama):
    with pytest.raises(InputError, match=r"no chat template. Conversations need"):
        hidden_states(TALKS, llm=llama)
    with pytest.raises(InputError, match=r"row 1 .* no conversation of text"):
        hidden_states([TALKS[0], [{"role": "user", "content": [{"image": 1}]}]], llm=llama)
