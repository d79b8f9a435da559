"""A trace's effects and lens, against plain hooks."""

import json

import numpy as np
import pandas as pd
import pytest
import torch

from cd_lightning import InputError, load, trace
from cd_lightning.experiments.trace import patching, route
from cd_lightning.experiments.trace.patches import PARTS, Patcher
from cd_lightning.llm.passes import forks
from cd_lightning.stats.bootstrap import RESAMPLES
from tests import tiny
from tests.llm.passes.test_passes import leaking
from tests.oracles import plain_states, sklearn_probe
from tests.plain_patching import PlainPatching
from tests.processes import all_finished, finished, start, start_ranks

TEMPLATE = "In {city} the {verb} of {country} is"
# The twins' verbs have unlike numbers of tokens.
FRAME = pd.DataFrame(
    [
        (city, verb, country, label, city, "test" if n < 2 else "train")
        for n, (city, country) in enumerate(
            [
                ("Paris", "Peru"),
                ("Oslo", "Chad"),
                ("Lima", "Cuba"),
                ("Rome", "Mali"),
                ("Bern", "Iran"),
            ]
        )
        for verb, label in (("city", "a"), ("zigzag", "b"))
    ],
    columns=["city", "verb", "country", "label", "pair", "split"],
)
FLAGS = {"template": TEMPLATE, "group_column": "pair", "split_column": "split"}
FLAGS["unequal_spans"] = "last"
ONE = (" in", " city")
SEVERAL = (" in {country}", " xq")
WITHOUT_HEADS = ("lfm2", "mamba")


@pytest.fixture(autouse=True)
def any_gap_counts(monkeypatch):
    """A random model has no behaviour to speak of, and its effects would be left out."""
    monkeypatch.setattr(route.TwinRows, "_lack", lambda *_: None)


def tokens(text):
    return tiny.tokenizer()(text, add_special_tokens=False)["input_ids"]


def prompt_and_spans(row):
    """The prompt's ids, and each span's positions: from tokenizing it piece by piece."""
    pieces = {
        '"In"': "In",
        "city": f" {row.city}",
        '"the"': " the",
        "verb": f" {row.verb}",
        '"of"': " of",
        "country": f" {row.country}",
        "prompt": " is",
    }
    ids = [tiny.tokenizer().bos_token_id]
    spans = {}
    for name, text in pieces.items():
        own = tokens(text)
        spans[name] = list(range(len(ids), len(ids) + len(own)))
        ids += own
    assert ids == tiny.tokenizer()(TEMPLATE.format(**row._asdict()))["input_ids"]
    return ids, spans


def plain_rows(model, answers):
    """For each test row its oracle, its spans and its twin's."""
    rows = list(FRAME.itertuples())[:4]
    found = []
    for at, row in enumerate(rows):
        ids, spans = prompt_and_spans(row)
        twin_ids, twin_spans = prompt_and_spans(rows[at ^ 1])
        own, theirs = (answers[side % 2].format(country=row.country) for side in (at, at + 1))
        oracle = PlainPatching(model, ids, twin_ids, [tokens(own), tokens(theirs)])
        found.append((oracle, spans, twin_spans))
    return found


def preferred(model, answers):
    """The answers by label, in the order that the model prefers, and their oracles."""
    rows = plain_rows(model, answers)
    if sum(oracle.gap for oracle, *_ in rows) < 0:
        answers = answers[::-1]
        rows = plain_rows(model, answers)
    return dict(zip("ab", answers, strict=True)), rows


def traced(model, answers=ONE, **flags):
    """The trace and its oracles, with the answers in the order that the model prefers."""
    by_label, rows = preferred(model, answers)
    options = {"llm": model, "tokenizer": tiny.tokenizer(), "progress": False} | FLAGS | flags
    return trace(FRAME, answers=by_label, **options), rows


def assert_equals_plain_hooks(found, rows, has_heads=True):
    gap = np.mean([oracle.gap for oracle, *_ in rows])
    close = {"abs": 1e-4 / gap, "rel": 1e-3}
    assert found.gap == pytest.approx(gap, abs=1e-4)
    table = found.to_dataframe()
    assert list(table.span.unique()) == list(rows[0][1])
    for name, own in table.groupby("span"):
        shifts = [oracle.span_shifts(spans[name], theirs[name]) for oracle, spans, theirs in rows]
        assert own.effect.tolist() == pytest.approx(np.mean(shifts, 0) / gap, **close), name
    assert len(found.parts) == (2 * len(table) if has_heads else 0)
    for (name, part), own in found.parts.query("span in ['verb', 'prompt']").groupby(
        ["span", "part"]
    ):
        shifts = [oracle.span_shifts(at[name], theirs[name], part) for oracle, at, theirs in rows]
        assert own.effect.tolist() == pytest.approx(np.mean(shifts, 0) / gap, **close), (name, part)
    margins = np.mean([oracle.margins() for oracle, *_ in rows], 0)
    assert found.lens.margin.tolist() == pytest.approx(margins, abs=1e-4)
    assert len(found.heads) == (12 if has_heads else 0)
    for head in found.heads.iloc[[0, 3, 5, 10]].itertuples() if has_heads else ():
        shifts = [oracle.head_shift((head.layer, head.head)) for oracle, *_ in rows]
        assert head.effect == pytest.approx(np.mean(shifts) / gap, **close)


def codes(found):
    return [each.code for each in found.warnings]


@pytest.mark.parametrize("family", [*tiny.DECODERS, "granitemoe"])
def test_spans_parts_heads_and_the_lens_equal_plain_hooks(family):
    answers = SEVERAL if family in ("llama", "gemma2", "gpt_neox", "mixtral", "bloom") else ONE
    cap = {"final_logit_softcapping": 2.0} if family == "gemma2" else {}
    found, rows = traced(tiny.model(family, **cap), answers)
    assert_equals_plain_hooks(found, rows, has_heads=family not in WITHOUT_HEADS)
    assert ("slow_path" in codes(found)) == (family in tiny.CANNOT_SHARE)
    assert ("no_heads" in codes(found)) == (family in WITHOUT_HEADS)
    assert ("no_parts" in codes(found)) == (family in WITHOUT_HEADS)
    assert ("attention" in found.sentence) == (family not in WITHOUT_HEADS)


def test_heads_wider_than_their_share_of_the_model_are_patched_whole():
    assert_equals_plain_hooks(*traced(tiny.model("qwen3", head_dim=16)))


def test_gemma_4s_heads_are_patched_though_their_width_differs_by_layer():
    model = tiny.model("gemma4_text")
    assert len({layer.self_attn.o_proj.in_features for layer in model.model.layers}) == 2
    found, rows = traced(model)
    assert_equals_plain_hooks(found, rows)
    assert not {"no_heads", "no_parts"} & set(codes(found))


@pytest.mark.parametrize("family", ["granitemoeshared", "falcon_h1"])
def test_a_layer_with_a_third_block_gives_heads_and_no_parts(family):
    found, _ = traced(tiny.model(family))
    assert found.parts.empty
    assert len(found.heads) == 12
    assert {"no_heads", "no_parts"} & set(codes(found)) == {"no_parts"}


@pytest.mark.parametrize("is_known", [True, False])
def test_gemma_3n_is_refused_since_a_patch_misses_three_of_its_streams(is_known, monkeypatch):
    if not is_known:
        monkeypatch.setattr("cd_lightning.experiments.trace.plan.active_stream", lambda _: None)
    model = tiny.model("gemma3n_text")
    with pytest.raises(InputError, match="more from layer to layer than one residual stream"):
        trace(
            FRAME, llm=model, tokenizer=tiny.tokenizer(), answers={"a": " in", "b": " of"}, **FLAGS
        )


@pytest.mark.parametrize("family", ["llama", "gemma4_text"])
def test_the_named_heads_are_patched_and_knocked_out_together(family, monkeypatch):
    named = [(2, 1), (0, 3), (1, 0), (1, 2)]
    monkeypatch.setattr(route.Route, "helping_heads", named)
    found, rows = traced(tiny.model(family))
    oracles = [oracle for oracle, *_ in rows]
    gap = np.mean([each.gap for each in oracles])
    expected = np.mean([each.head_shift(*named) for each in oracles]) / gap
    assert found.route.together.values == pytest.approx([expected], abs=1e-3)
    assert f"L2H1, L0H3, L1H0 and L1H2 together reproduces {expected:.0%} " in found.sentence

    by_layer = zip(*(each.head_outputs(each.ids) for each in oracles), strict=True)
    means = [torch.stack(outputs).mean(0) for outputs in by_layer]
    without = [each.plain + each.head_shift(*named, outputs=means) for each in oracles]
    left = np.mean(without) / np.mean([each.plain for each in oracles])
    assert (found.knockout.heads, found.knockout.left) == (named, pytest.approx(left, abs=1e-3))
    assert f"leaves {left:.0%} " in found.sentence


def test_a_list_of_answers_scores_their_summed_probability_and_may_hold_the_likeliest_token():
    model = tiny.model()
    prompts = [prompt_and_spans(row)[0] for row in list(FRAME.itertuples())[:4]]
    with torch.no_grad():
        model.lm_head.weight[tokens(" is")[0]] = (
            3 * model.model(torch.tensor(prompts[:1]))[0][0, -1]
        )
        likeliest = [model(torch.tensor([ids])).logits[0, -1].argmax().item() for ids in prompts]
    answers = {"a": [" is", " xq"], "b": [" of", " city", " of the"]}

    def log_probability(ids, texts):
        oracles = (PlainPatching(model, ids, ids, [tokens(" in"), tokens(text)]) for text in texts)
        return np.logaddexp.reduce([each.plain for each in oracles])  # Each is over that of " in".

    # " of" includes " of the".
    odds = [
        log_probability(p, answers["b"][:2]) - log_probability(p, answers["a"]) for p in prompts
    ]
    found = trace(FRAME, llm=model, tokenizer=tiny.tokenizer(), answers=answers, **FLAGS)
    assert found.gap == pytest.approx(np.mean(odds[1::2]) - np.mean(odds[::2]), abs=1e-3)
    assert found.top_answer_share == likeliest[::2].count(tokens(" is")[0]) / 4 > 0


def test_a_change_that_is_mostly_in_the_answers_later_tokens_is_warned_of():
    assert "later_tokens" not in codes(traced(tiny.model())[0])
    assert "later_tokens" in codes(traced(tiny.model(), (" in the", " in city"))[0])


def test_the_self_check_catches_patches_that_leak_and_full_passes_are_used(monkeypatch):
    monkeypatch.setattr(forks, "Keys", leaking)
    found, rows = traced(tiny.model())
    assert_equals_plain_hooks(found, rows)
    assert "slow_path" in codes(found)


@pytest.mark.parametrize("broken", PARTS.values())
def test_the_self_check_catches_a_patch_inside_a_layer_that_does_nothing(broken, monkeypatch):
    usual = forks.Forks._edited_inputs

    def edited(self, site, inputs):
        return inputs if site == broken else usual(self, site, inputs)

    monkeypatch.setattr(forks.Forks, "_edited_inputs", edited)
    found, rows = traced(tiny.model())
    assert_equals_plain_hooks(found, rows)
    assert "slow_path" in codes(found)


def test_a_tiny_memory_budget_gives_the_same_trace():
    assert_equals_plain_hooks(*traced(tiny.model(), memory_gb=1e-5))


def test_each_spans_probes_are_scikit_learns_on_its_last_token():
    model = tiny.model()
    found, _ = traced(model, metric="auc")
    prompts, spans = zip(*map(prompt_and_spans, FRAME.itertuples()), strict=True)
    labels = np.arange(len(FRAME)) % 2
    for name in ("verb", "country", "prompt"):
        states = plain_states(model, prompts, "residual", "last", [each[name] for each in spans])
        expected = []
        for layer in states.transpose(0, 1):
            logits = sklearn_probe(layer[4:], labels[4:], standardize=True)[1](layer[:4])
            expected.append(np.mean(logits[1::2, None] > logits[None, ::2]))
        assert found.to_dataframe().query("span == @name").score.tolist() == pytest.approx(expected)


def test_a_stopped_trace_goes_on_and_a_finished_one_loads_no_llm(llama, monkeypatch):
    answers, rows = preferred(tiny.model(), ONE)
    flags = {"llm": llama, "answers": answers, "progress": False, **FLAGS}
    monkeypatch.setattr(patching, "CPU_TOKENS_AT_ONCE", 1)
    patched = []
    usual = Patcher.shifts

    def counted(patcher, pairs):
        if len(patched) == 3:
            patched.append(0)
            raise KeyboardInterrupt
        patched.append(len(pairs))
        return usual(patcher, pairs)

    monkeypatch.setattr(Patcher, "shifts", counted)
    with pytest.raises(KeyboardInterrupt):
        trace(FRAME, **flags)
    first = trace(FRAME, **flags)
    assert patched == [1, 1, 1, 0, 1]
    assert_equals_plain_hooks(first, rows)
    monkeypatch.setattr("cd_lightning.llm.weights.loading.load_llm", None)
    reordered = trace(FRAME.iloc[::-1], **flags)
    assert reordered.heads.effect.tolist() == pytest.approx(first.heads.effect.tolist())


def test_other_answers_or_another_head_are_not_served_from_the_cache():
    model = tiny.model(tie_word_embeddings=False)
    traced(model)
    assert_equals_plain_hooks(*traced(model, SEVERAL))
    with torch.no_grad():
        model.lm_head.weight.normal_(std=0.15)
    assert_equals_plain_hooks(*traced(model))


@pytest.mark.parametrize("launcher", ["a cluster", "Lightning"])
def test_two_ranks_share_the_work_and_give_one_ranks_trace(launcher, llama, tmp_path, monkeypatch):
    monkeypatch.setattr("cd_lightning.stats.bootstrap.RESAMPLES", RESAMPLES)  # As the ranks have.
    pairs = [
        (f"{city} the city {verb}", verb, city) for city in "ABCDEFGH" for verb in ("is", "of")
    ]
    pd.DataFrame(pairs, columns=["text", "label", "pair"]).to_csv("rows.csv", index=False)
    flags = {"group_column": "pair", "folds": 2}
    given = {"llm": llama, "progress": False, **flags}
    answers = {"is": " in", "of": " city"}
    if trace("rows.csv", answers=answers, **given).gap < 0:
        answers = {"is": " city", "of": " in"}
    alone = trace("rows.csv", answers=answers, **given)
    flags |= {"dataset": "rows.csv", "answers": json.dumps(answers), "cache_dir": "other"}
    arguments = [f"--data.{name}={value}" for name, value in flags.items()]
    arguments.append("--output=shared")
    if launcher == "a cluster":
        all_finished(start_ranks(llama, 2, *arguments, subcommand="trace"))
    else:
        forked = ["--trainer.devices=2", "--trainer.strategy=ddp_fork"]
        finished(start(llama, *arguments, *forked, subcommand="trace"))
    shared = load(tmp_path / "shared")
    assert len(shared.heads) == 12
    assert [rank.n_test for rank in shared.provenance.ranks] == [8, 8]
    pd.testing.assert_frame_equal(shared.to_dataframe(), alone.to_dataframe(), atol=1e-3)
    pd.testing.assert_frame_equal(shared.parts, alone.parts, atol=1e-3)
    pd.testing.assert_frame_equal(shared.heads, alone.heads, atol=1e-3)
