"""Every token's score is the probe's logit on the state that plain hooks give."""

import numpy as np
import pytest
import torch

from cd_lightning import InputError, probe
from cd_lightning.llm.passes.tree import TreeBatch
from cd_lightning.llm.whole_prompts import WholePrompt
from tests import tiny
from tests.experiments.predict.long_rows import (
    LONG,
    SHORT,
    by_layer,
    chat,
    chat_tokenizer,
    ids_of,
    logits,
    trained,
)
from tests.first_letters import QUIET, TEXTS, THREE
from tests.oracles import plain_token_scores
from tests.plain_generation import OPTIONS, TEMPLATE, columns, questions

CLOSE = {"rel": 1e-3, "abs": 2e-3}


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("llama", {"site": "residual", "pooling": "last"}),
        ("llama", {"probe": "mean_difference"}),
        *((family, {}) for family in ("gpt2", "gemma3_text", "mixtral", "lfm2", "bert")),
    ],
)
def test_scores_are_the_weights_on_plain_states(family, options, monkeypatch):
    monkeypatch.setattr("cd_lightning.llm.passes.batch_size.CPU_BATCH_TOKENS", 50)
    model = tiny.model(family)
    result = trained(model, **options)
    texts = [*LONG[:4], LONG[0] + " So it is.", SHORT[0], SHORT[0]]
    table = result.token_scores(texts, **QUIET)
    assert list(table) == ["row", "token", "start", "end", "layer", "score"]
    for row, text in enumerate(texts):
        expected = plain_token_scores(model, ids_of(text), result)
        assert by_layer(table, row) == pytest.approx(expected, **CLOSE)


def test_a_rows_logit_is_the_mean_of_its_tokens_and_follows_the_positive_label(llama):
    result = trained(llama, template="Is it so? {text} Yes or no:")
    for label in "01":
        asked = {"layer": 1, "positive_label": label, **QUIET}
        table = result.token_scores(SHORT[:5], **asked)
        expected = logits(result.predict(SHORT[:5], **asked))
        assert set(table.layer) == {1}
        assert table.groupby("row").score.mean().to_numpy() == pytest.approx(expected, **CLOSE)


@pytest.mark.parametrize("options", [{}, {"template": "Read: {text} Done."}, {"noise": True}])
def test_start_and_end_count_in_the_rows_own_text(llama, options):
    text = "a Köln 日本 🙂 is in France."
    table = trained(llama, **options).token_scores([text], layer=0, **QUIET)
    own = table[table.end > 0]
    covered = {at for token in own.itertuples() for at in range(token.start, token.end)}
    assert covered == set(range(len(text)))
    assert all(
        text[each.start : each.end].strip() == each.token.strip() for each in own.itertuples()
    )
    assert table.iloc[0].tolist()[:4] == [0, "<bos>", 0, 0]


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("m.content", "Lyon is big.So: It is.And Paris?"),
        ("m.content | trim", "Lyon is big.So: It is.And Paris?"),
        ("m.content.split(':')[-1] | trim", "Lyon is big.It is.And Paris?"),
    ],
)
def test_a_role_has_the_tokens_of_all_its_turns_as_the_template_writes_them(content, said):
    tokenizer = chat_tokenizer()
    tokenizer.chat_template = tokenizer.chat_template.replace("m.content | trim", content)
    result = trained(tiny.model(), list(map(chat, TEXTS)), tokenizer, span="user")
    contents = ["  Lyon is big.", "And Paris?", "So: It is.", "Lyon is big.", "And Paris?"]
    table = result.token_scores([chat(*contents)], layer=2, **QUIET)
    joined = "\n".join(contents)
    assert "".join(table.token).lstrip() == said
    own = [joined[each.start : each.end].strip() for each in table.itertuples()]
    assert own == [token.strip() for token in table.token]
    assert table.start.is_monotonic_increasing


def test_a_probe_of_responses_scores_the_tokens_of_each_new_response(llama):
    rows = columns(questions())
    options = {"span": "response", "pooling": "mean", "statistics": False, **OPTIONS, **QUIET}
    # A response takes its prompt past this limit, and is read whole all the same.
    longest = max(len(ids_of(TEMPLATE.format(question=each))) for each in rows["question"][:6])
    result = probe(rows, llm=llama, max_tokens=longest + 1, **options)
    new = {"question": rows["question"][:6]}
    table = result.token_scores(new, layer=1, **QUIET)
    predicted = result.predict(new, layer=1, **QUIET).dropna(subset="probability")
    means = table.groupby("row").score.mean().to_numpy()
    assert means == pytest.approx(logits(predicted), **CLOSE)
    for each in table.itertuples():
        assert predicted.response[each.row][each.start : each.end].strip() == each.token.strip()


def test_no_state_of_a_token_is_carried_between_batches_or_cached(llama, monkeypatch, tmp_path):
    result = trained(llama)
    monkeypatch.setattr("cd_lightning.llm.passes.batch_size.CPU_BATCH_TOKENS", 50)
    readable = TreeBatch.readable
    carried = set()

    def watched(batch, site, name, values):
        found = readable(batch, site, name, values)
        if len(found) > 50:
            carried.add(found.shape[1])
        return found

    def cached_bytes():
        return sum(each.stat().st_size for each in tmp_path.glob("cache/**/*.safetensors"))

    before = cached_bytes()
    monkeypatch.setattr("cd_lightning.llm.passes.checks.SHORT_PROMPT", 0)
    monkeypatch.setattr("cd_lightning.llm.passes.checks._sample", lambda requests: requests[:2])
    monkeypatch.setattr(TreeBatch, "readable", watched)
    table = result.token_scores(LONG, **QUIET)
    assert carried == {1}
    assert 0 < cached_bytes() - before < 3 * 4 * len(table)


def test_scores_come_from_the_cache_but_never_those_of_another_probe(llama, on_load):
    first, other = trained(llama), trained(llama, l2=100)
    table = first.token_scores(LONG[:2], **QUIET)
    loads = []
    on_load(loads.append)
    assert first.token_scores(LONG[:2], **QUIET).equals(table)
    assert not loads
    expected = plain_token_scores(tiny.model(), ids_of(LONG[0]), other)
    assert by_layer(other.token_scores(LONG[:2], **QUIET)) == pytest.approx(expected, **CLOSE)


def test_a_fast_path_that_spoils_token_scores_is_not_taken(llama, monkeypatch, caplog):
    result = trained(llama)
    readable = TreeBatch.readable

    def spoiled(*arguments):
        values = readable(*arguments)
        return values.roll(1, 0) if values.shape[1] == 1 else values

    monkeypatch.setattr(TreeBatch, "readable", spoiled)
    table = result.token_scores(LONG[:5], **QUIET)
    expected = plain_token_scores(tiny.model(), ids_of(LONG[0]), result)
    assert by_layer(table) == pytest.approx(expected, **CLOSE)
    assert "off by" in caplog.text


@pytest.mark.parametrize("is_causal", [True, False])
def test_pieces_fit_cover_each_token_once_and_give_it_context(is_causal):
    generator = np.random.default_rng(0)
    for _ in range(300):
        length, limit = generator.integers([20, 8], [300, 80]).tolist()
        start, stop = sorted(generator.choice(length + 1, 2, replace=False).tolist())
        opening = max(1, start)
        closing = int(not is_causal)
        ids = tuple(range(length))  # A token is its own position.
        prompt = WholePrompt(ids, "", np.zeros(0), [range(start, stop)], [], opening, closing)
        pieces = list(prompt.pieces(limit, is_causal))
        read = [piece.ids[at + piece.shift] for piece in pieces for at in piece.tokens]
        assert read == list(range(start, stop))
        assert len(pieces) == 1 or length > limit
        for piece in pieces:
            assert len(piece.ids) == min(limit, length)
            assert list(piece.ids) == sorted(set(piece.ids))
            assert piece.ids[0] == 0
            assert is_causal or piece.ids[-1] == length - 1
            context = limit // 4 if is_causal else limit // 8
            assert set(ids[: piece.tokens[0]][-context:]) <= set(piece.ids)
            assert is_causal or set(ids[piece.tokens[-1] :][:context]) <= set(piece.ids)


def test_a_row_past_the_context_is_read_in_pieces_that_begin_as_the_prompt_does():
    model = tiny.model("gpt2", n_positions=41)
    result = trained(model)
    text = " ".join(LONG[:2])
    bos, *ids = ids_of(text)
    found = by_layer(result.token_scores([text], **QUIET))
    assert found.shape[1] == 1 + len(ids) > 100
    first, second, last = (
        plain_token_scores(model, [bos, *own], result) for own in (ids[:40], ids[20:60], ids[-40:])
    )
    assert found[:, :41] == pytest.approx(first, **CLOSE)
    assert found[:, 41:61] == pytest.approx(second[:, 21:], **CLOSE)
    assert found[:, -1] == pytest.approx(last[:, -1], **CLOSE)


def test_half_precision_states_are_projected_in_full_precision():
    model = tiny.model().to(torch.bfloat16)
    result = trained(model)
    expected = plain_token_scores(model, ids_of(LONG[0]), result)
    assert by_layer(result.token_scores(LONG[:1], **QUIET)) == pytest.approx(expected, **CLOSE)


def test_a_probe_without_one_direction_is_refused(llama):
    of_three = probe(TEXTS, THREE, llm=llama, statistics=False, group_column="none", **QUIET)
    for result in (of_three, trained(llama, probe="mlp")):
        with pytest.raises(InputError, match="needs a linear probe of two labels"):
            result.token_scores(SHORT[:1], **QUIET)


@pytest.mark.parametrize("text", [SHORT[0], "$x^$ " + LONG[0] * 2, {"text": SHORT[0]}])
def test_the_map_shows_the_scores_of_one_text(llama, text):
    result = trained(llama)
    figure = result.plot_tokens(text, **QUIET)
    text = text if isinstance(text, str) else text["text"]
    axes = figure.axes[0]
    expected = plain_token_scores(tiny.model(), ids_of(text), result)
    assert axes.collections[0].get_array().T.data == pytest.approx(expected, **CLOSE)
    labels = "".join(label.get_text() for label in axes.get_yticklabels())
    assert labels.replace(" ", "") == "<bos>" + text.replace(" ", "")
    assert figure._repr_png_().startswith(b"\x89PNG")
    with pytest.raises(InputError, match="draws one text"):
        result.plot_tokens(SHORT[:2], **QUIET)
