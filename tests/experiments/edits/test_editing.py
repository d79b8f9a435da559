"""Effects of edits, against hooks on the plain forward pass, and on a planted circuit."""

import re
from collections import Counter
from itertools import product

import numpy as np
import pandas as pd
import pytest
import torch
from peft import LoraConfig, get_peft_model

from cd_lightning import InputError, load, probe
from cd_lightning.base import style
from cd_lightning.data.examples import Example
from cd_lightning.experiments.edits import editing, scores
from cd_lightning.experiments.edits.editing import rows_to_edit
from cd_lightning.llm.passes import forks
from cd_lightning.report.assembly import make_report
from cd_lightning.report.collecting import collect
from cd_lightning.runs import terminal
from tests import tiny
from tests.first_letters import QUIET
from tests.llm.passes.test_passes import leaking
from tests.llm.test_spans import tokens
from tests.oracles import answer_scores, plain_states
from tests.processes import all_finished, start_ranks
from tests.run_folders import results

CITIES = ["Paris", "Oslo", "Lima", "Rome", "Cairo", "Quito", "Bern"]
FRAME = pd.DataFrame(
    [
        (city, verb, verb, "test" if n < 2 else "train")
        for n, city in enumerate(CITIES)
        for verb in ("is", "of")
    ],
    columns=["city", "verb", "label", "split"],
)
FLAGS = {"template": "{city} {verb} the", "split_column": "split", "statistics": False, **QUIET}
ONE, SEVERAL = {"is": " in", "of": " city"}, {"is": " in Peru", "of": " xq."}


def run(model, answers=ONE, **flags):
    return probe(FRAME, llm=model, tokenizer=tiny.tokenizer(), answers=answers, **FLAGS | flags)


def by_hand(model, answers, span="prompt", pooling="last"):
    prompts = [f"{city} {verb} the" for city, verb in zip(FRAME.city, FRAME.verb, strict=True)]
    starts = [len(city) + 1 if span == "verb" else 0 for city in FRAME.city]
    ids, spans = zip(
        *(
            tokens(p, at, at + 2 if span == "verb" else 99)
            for p, at in zip(prompts, starts, strict=True)
        ),
        strict=True,
    )
    spans = [range(len(each)) for each in ids] if span == "prompt" else spans
    states = plain_states(model, ids, "residual", pooling, spans)
    labels = np.arange(len(ids)) % 2
    means = [states[4:][labels[4:] == label].mean(0) for label in (0, 1)]
    words = tiny.tokenizer()(list(answers.values()), add_special_tokens=False)["input_ids"]
    odds = np.zeros((4, 4))
    for row, other in enumerate(1 - labels[:4]):
        odds[row, 0] = np.diff(answer_scores(model, ids[row], words))[0]
        for layer in range(3):
            along = torch.nn.functional.normalize(means[1][layer] - means[0][layer], dim=0)
            shift = (means[other][layer] - states[row, layer]) @ along * along
            edit = (layer, spans[row][-1:] if pooling == "last" else spans[row], shift)
            odds[row, 1 + layer] = np.diff(answer_scores(model, ids[row], words, edit))[0]
    gap = abs(odds[1::2, 0].mean() - odds[::2, 0].mean())
    return gap, ((odds[:, 1:] - odds[:, :1]) * (1 - 2 * labels[:4, None])).mean(0) / gap


@pytest.mark.parametrize("family", tiny.DECODERS)
def test_effects_equal_plain_hooks(family):
    model = tiny.model(family)
    answers = [ONE, SEVERAL][len(family) % 2]
    found = run(model, answers)
    gap, effect = by_hand(model, answers)
    assert found.causal.gap == pytest.approx(gap, rel=1e-3)
    assert found.causal.effect == pytest.approx(effect, abs=1e-3, rel=1e-3)
    is_slow = "slow_path" in [each.code for each in found.warnings]
    assert is_slow == (family in tiny.CANNOT_SHARE)


@pytest.mark.parametrize("answers", [ONE, SEVERAL])
@pytest.mark.parametrize("read", [{"span": "verb"}, {"pooling": "mean"}, {"pooling": "max"}])
def test_so_they_do_at_a_span_and_on_all_tokens_that_are_pooled(answers, read):
    found = run(model := tiny.model(), answers, **read)
    _, effect = by_hand(model, answers, **read)
    assert found.causal.effect == pytest.approx(effect, abs=1e-3, rel=1e-3)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("size", [2, 7, 400])
def test_at_most_300_rows_are_edited_with_twins_together_and_every_label(size, seed):
    labels = [at % 2 if at > 3 else 2 for at in range(4200)]
    rows = [Example(at, (str(at),), label, str(at // size)) for at, label in enumerate(labels)]
    edited = rows_to_edit(rows, True, seed)
    groups = Counter(row.group for row in edited)
    assert 280 <= len(edited) <= 300
    assert edited == rows_to_edit(rows, True, seed) != rows_to_edit(rows, True, seed + 1)
    assert {row.label for row in edited} == {0, 1, 2}
    assert (np.median(list(groups.values())) == size) == (size < 400)
    assert rows_to_edit(rows[:300], True, seed) == rows[:300]


def test_a_sample_of_the_test_rows_has_the_effects_of_a_run_that_tests_only_those(monkeypatch):
    model = tiny.model()
    monkeypatch.setattr(editing, "rows_to_edit", lambda rows, *_: rows[:4])
    more = pd.concat(
        [FRAME, FRAME[:4].assign(city=["Riga", "Riga", "Kiev", "Kiev"])], ignore_index=True
    )
    found = probe(more, llm=model, tokenizer=tiny.tokenizer(), answers=ONE, **FLAGS)
    assert (found.n_test, found.causal.n_edited) == (8, 4)
    assert found.causal.effect == pytest.approx(by_hand(model, ONE)[1], abs=1e-3, rel=1e-3)


def test_an_adapter_is_part_of_the_model_that_is_edited():
    tuned = get_peft_model(tiny.model(), LoraConfig(init_lora_weights=False)).eval()
    expected = by_hand(tuned.get_base_model(), ONE)[1]
    assert run(tuned).causal.effect == pytest.approx(expected, abs=1e-3)


def test_forks_that_go_wrong_are_caught_and_full_passes_used(monkeypatch):
    monkeypatch.setattr(forks, "Keys", leaking)
    found = run(model := tiny.model())
    assert found.causal.effect == pytest.approx(by_hand(model, ONE)[1], abs=1e-3)
    assert "starting at the edited layer was off" in found.warnings[-2].message


def planted():
    """A Llama in which layer 0 copies the verb's sign to feature 3 of later tokens.

    Nothing reads that. Layer 2 copies the sign to feature 1, by which the last token answers.
    """
    model = tiny.model(num_hidden_layers=5)
    ids = tiny.tokenizer()([" is", " of", " in", " city"])
    is_, of, in_, city = (each[1] for each in ids["input_ids"])
    layers = model.model.layers
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.fill_("norm" in name)
        model.model.embed_tokens.weight[:, 8:] = torch.randn(tiny.VOCABULARY, 24) / 50 + 1
        model.model.embed_tokens.weight[[is_, of], 0] = torch.tensor([1.0, -1])
        for layer, target, gain in ((0, 3, 3), (2, 1, 12)):
            # Attention without queries takes the mean of the prompt.
            layers[layer].self_attn.v_proj.weight[0, 0] = 1
            layers[layer].self_attn.o_proj.weight[target, 0] = gain
        model.lm_head.weight[[in_, city], 1] = torch.tensor([50.0, -50])
    return model


MANY = pd.DataFrame(
    [(f"{a} {b}", verb, verb) for a in CITIES for b in CITIES for verb in ("is", "of")],
    columns=["city", "verb", "label"],
)


def planted_run(**flags):
    flags = {"answers": ONE, "template": "{city} {verb} {then} the", **QUIET, **flags}
    return probe(MANY.assign(then="Peru"), llm=planted(), tokenizer=tiny.tokenizer(), **flags)


def test_a_feature_that_is_read_early_is_found_where_it_is_used():
    last = planted_run()
    at_verb = planted_run(span="verb")
    unused = planted_run(span="then")
    assert (last.concept_depth.layer, last.causal.used_from.interval) == (0, [2, 2])
    assert "read from layer 0 of 5" in last.verdict.sentence
    assert last.verdict.sentence.endswith(
        "Swapping the labels' mean difference at the last token changes the answer from layer 2 "
        "(95% interval 2 to 2); earlier layers may do so at other tokens."
    )
    assert planted_run(span="verb", groups="city").verdict.sentence.endswith(
        "The concept is used from layer 0 (95% interval 0 to 0) until layer 1 (95% interval 1 to "
        '1) at the last token of "verb"; later layers may use it at other tokens.'
    )
    assert (at_verb.causal.used_from.layer, at_verb.causal.used_until.layer) == (0, 1)
    assert at_verb.causal.flipped == [1, 1, 0, 0, 0]
    assert max(map(abs, at_verb.causal.random_effect)) < 0.5
    assert (unused.concept_depth.layer, unused.causal.own_accuracy) == (0, 1)
    assert unused.causal.used_from is None


def test_a_report_gives_the_effect_and_its_control_in_a_section():
    found = planted_run(root_dir="logs")
    (section,) = make_report(collect(["logs"])).sections
    control = found.causal.random_effect
    assert section.kind == "Edits"
    assert f"The effect is {found.causal.effect[2]:.2f} at layer 2" in section.sentence
    assert f"control is {control[2]:z.2f} there" in section.sentence
    assert f"at most {max(map(abs, control)):.2f}" in section.sentence
    with style.house_style():
        _, lower = section.draw().figure.axes
    drawn = {line.get_label(): list(line.get_ydata()) for line in lower.lines}
    assert (drawn["Effect"], drawn["Random direction"]) == (found.causal.effect, control)


def test_a_model_that_cannot_do_the_task_has_no_use_to_explain():
    found = planted_run(answers={"is": " the", "of": " France"})
    assert (found.causal.used_from, found.causal.used_until) == (None, None)
    assert "no_behaviour" in [each.code for each in found.warnings]
    assert "edits show nothing" in found.verdict.sentence
    assert len(found.plot().axes) == 1
    assert not re.search("effect|logit difference|used", "\n".join(terminal.summary(found)))


def test_steering_adds_the_distance_between_the_means_and_leaves_the_model_as_it_was():
    result = run(model := tiny.model())
    ids = tiny.tokenizer()([f"{c} {v} the" for c, v in zip(FRAME.city, FRAME.verb, strict=True)])
    states = plain_states(model, ids["input_ids"], "residual")
    prompt = torch.tensor(ids["input_ids"][:1])
    options = {"max_new_tokens": 4, "do_sample": False}
    before = model.generate(prompt, **options)
    with result.steer(model, layer=1, towards="of", strength=2):
        moved = plain_states(model, ids["input_ids"][:1], "residual")[0]
    assert moved[0].equal(states[0, 0])
    expected = 2 * (states[5::2, 1].mean(0) - states[4::2, 1].mean(0))
    assert torch.allclose(moved[1] - states[0, 1], expected, atol=1e-4)
    with result.steer(model, layer=1, towards="of", strength=30):
        assert not model.generate(prompt, **options).equal(before)
    assert model.generate(prompt, **options).equal(before)
    for flags, message in (
        ({"towards": "x"}, "one of: is, of"),
        ({"layer": 3}, "0 to 2"),
        ({"layer": 0.5}, "0 to 2"),
    ):
        with (
            pytest.raises(InputError, match=message),
            result.steer(model, **{"layer": 0, "towards": "is"} | flags),
        ):
            pass


def test_within_groups_a_bystander_of_the_label_cancels():
    """The label is the second city. It mostly goes along with the verb, which alone is answered."""
    rows = [
        (f"{a} {b}", verb, then, then)
        for at, (a, b) in enumerate(product(CITIES, CITIES[:6]))
        for verb in [("is", "of")[at % 2]]
        for times in range(4)
        for then in [("Peru", "Chile")[at % 2 ^ (times == 0)]]
    ]
    frame = pd.DataFrame(rows, columns=["city", "verb", "then", "label"])
    frame["more"] = (CITIES * len(frame))[: len(frame)]
    answers = {"Peru": " in", "Chile": " city"}
    flags = {"template": "{city} {verb} {then} {more} the", "answers": answers, **QUIET}
    flags |= {"llm": (model := planted()), "tokenizer": tiny.tokenizer()}
    plain = probe(frame, **flags)
    paired = probe(frame, groups="city", **flags)
    assert (plain.causal.within_groups, paired.causal.within_groups) == (False, True)
    assert paired.causal.gap < plain.causal.gap / 10
    assert paired.causal.used_from is None

    def verb_feature(result):
        ids = tiny.tokenizer()(["Oslo Rome is Peru Bern the"])["input_ids"]
        with result.steer(model, layer=2, towards="Peru"):
            moved = plain_states(model, ids, "residual")
        return abs(moved - plain_states(model, ids, "residual"))[0, 2, 1]

    assert verb_feature(paired) < verb_feature(plain) / 10


def test_cached_effects_follow_their_rows_when_a_row_is_inserted(llama, monkeypatch):
    first = probe(FRAME, llm=llama, answers=ONE, **FLAGS)
    monkeypatch.delattr("cd_lightning.llm.weights.loading.load_llm")
    longer = pd.concat([FRAME.head(1).assign(label=None), FRAME])
    assert probe(longer, llm=llama, answers=ONE, **FLAGS).causal.effect == first.causal.effect


def test_an_adapter_on_the_head_alone_gives_new_effects():
    settings = LoraConfig(target_modules=["lm_head"], init_lora_weights=False)
    tuned = get_peft_model(tiny.model(), settings).eval()
    with_it = run(tuned).causal.gap
    with tuned.disable_adapter():
        without = run(tuned).causal.gap
    assert without == pytest.approx(by_hand(tiny.model(), ONE)[0], rel=1e-3)
    assert with_it == pytest.approx(by_hand(tuned.get_base_model(), ONE)[0], rel=1e-3)
    assert with_it != pytest.approx(without, rel=1e-2)


AGREEMENT = ["--data.dataset=agreement", "--data.answers=auto", "--data.limit=80"]


def test_ranks_folds_and_a_run_that_was_stopped_give_the_same_effects(fit, llama, monkeypatch):
    flags = [*AGREEMENT, "--data.folds=2", "--data.span=subject"]
    monkeypatch.setattr(scores, "CPU_TOKENS_AT_ONCE", 100)
    scored, usual = [], scores._scores

    def counted(batcher, scorer, rows):
        if len(scored) == 2:
            scored.append(0)
            raise SystemExit(143)
        scored.append(len(rows))
        return usual(batcher, scorer, rows)

    monkeypatch.setattr(scores, "_scores", counted)
    with pytest.raises(SystemExit, match="143"):
        fit(*flags)
    alone = load(fit(*flags))
    assert (sum(scored), alone.causal.answers) == (80, [" is", " are"])
    all_finished(start_ranks(llama, 2, *flags, "--data.cache_dir=other"))
    assert load("lightning_logs/version_1").causal.effect == pytest.approx(
        alone.causal.effect, abs=1e-3
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("quantization", ["nf4", "int8"])
def test_a_quantized_model_is_edited_too(quantization, fit, command):
    llm = tiny.save("llm", hidden_size=128, intermediate_size=128)
    run = fit(*AGREEMENT[:2], "--data.limit=20", "--data.quantization", quantization, llm=llm)
    assert all(np.isfinite(results(run)["causal"]["effect"]))
    assert results(command("test", "--ckpt_path", run))["auc"] == results(run)["auc"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--data.site=mlp_input"], "an edit at --data.site mlp_input"),
        (["--data.task=regression"], "Regression has no classes. Leave out --data.answers"),
        (['--data.answers={singular: " is", dual: " are"}'], "names dual"),
        (['--data.answers={singular: " is"}'], "no answer for plural"),
        (['--data.answers={singular: " is", plural: " is"}'], 'have the answer " is"'),
        (["--data.answers={singular: 1, plural: 2}"], "a text in quotes"),
        ([], "is an encoder"),
    ],
)
def test_what_cannot_be_edited_is_refused_before_the_weights_load(
    flags, message, fit, llama, monkeypatch
):
    monkeypatch.delattr("cd_lightning.llm.weights.loading.load_llm")
    with pytest.raises(SystemExit, match=message):
        fit(*AGREEMENT, *flags, llm=llama if flags else tiny.save("bert", "bert"))
