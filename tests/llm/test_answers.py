"""Answers' scores, against the log-probability of prompt and answer as one text."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
import yaml
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from cd_lightning import InputError, load, probe, trace
from cd_lightning.llm.answers import AnswerScorer, answer_prefixes
from cd_lightning.llm.architecture import HEAD
from cd_lightning.llm.layout import LoadedLlm
from cd_lightning.llm.passes.batching import Batcher
from cd_lightning.llm.passes.strategies import Passes
from cd_lightning.llm.requests import Read, Request
from tests import tiny
from tests.first_letters import QUIET, TEXTS
from tests.oracles import answer_scores
from tests.run_folders import plan_of, scores
from tests.tables import labelled

FRAME = pd.DataFrame(
    {
        "text": TEXTS[:24],
        "label": ["a", "b"] * 12,
        "split": ["test"] * 8 + ["train"] * 16,
        "name": ["Peru", "the city", "xq"] * 8,
    }
)
INST = (
    "{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    "{% else %} {{ m.content }}<eos>{% endif %}{% endfor %}"
)


def sentencepiece():
    """A tokenizer that puts a dummy space before a text, as Llama 2's does."""
    bpe = Tokenizer(models.BPE(unk_token="<unk>"))
    bpe.pre_tokenizer = pre_tokenizers.Metaspace()
    bpe.decoder = decoders.Metaspace()
    trainer = trainers.BpeTrainer(
        vocab_size=tiny.VOCABULARY, special_tokens=["<eos>", "<bos>", "<unk>"], show_progress=False
    )
    bpe.train_from_iterator([*TEXTS, *["[INST] Answer: Yes No (A) 3 [/INST]"] * 20], trainer)
    bpe.post_processor = processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", 1)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=bpe, bos_token="<bos>", eos_token="<eos>", chat_template=INST
    )


@torch.no_grad()
def whole_gap(model, tokenizer, texts):
    """The difference between the two classes' mean log-odds, from whole texts.

    `texts` has, for each test row, the prompt followed by each label's answer.
    """

    def log_probability(text):
        ids = torch.tensor(tokenizer(text)["input_ids"])
        logs = model(ids[None]).logits[0, :-1].double().log_softmax(-1)
        return logs.gather(1, ids[1:, None]).sum().item()

    odds = np.array([log_probability(second) - log_probability(first) for first, second in texts])
    return abs(odds[1::2].mean() - odds[::2].mean())


@pytest.mark.parametrize("make", [tiny.tokenizer, sentencepiece])
@pytest.mark.parametrize(
    ("template", "answers"),
    [
        ("{text} Answer: ", ["Yes", "No"]),
        ("{text} Answer:", [" Yes", " 3"]),
        ("{text} Answer: (", ["A", "No"]),
        ("{text}\n", ["Yes", "No"]),
        ("[INST] {text} [/INST]", ["Yes", "No"]),
        ("{text} It is in", [" {name}", " No"]),
    ],
)
def test_the_gap_is_that_of_the_whole_texts(make, template, answers):
    model = tiny.model()
    tokenizer = make()
    flags = {"template": template, "split_column": "split", "statistics": False, **QUIET}
    by_label = dict(zip("ab", answers, strict=True))
    found = probe(FRAME, llm=model, tokenizer=tokenizer, answers=by_label, **flags)
    rows = FRAME.head(8).to_dict("records")
    texts = [[(template + answer).format(**row) for answer in answers] for row in rows]
    assert found.causal.gap == pytest.approx(whole_gap(model, tokenizer, texts), abs=1e-4)


@pytest.mark.parametrize("family", ["llama", "gemma2", "opt"])
def test_long_answers_run_no_layer_again_and_bring_only_their_own_tokens_to_the_host(
    family, monkeypatch
):
    model = tiny.model(family)
    ids = (5, 6, 7)
    answers = [(8, 9, 10), (8, 11), (12,)]
    llm = LoadedLlm(model)
    requests = [Request(ids + stem, Read(HEAD)) for stem in answer_prefixes(answers)]
    states = Batcher(Passes(llm), causal=True).stacked([requests])
    expected = answer_scores(model, ids, answers)
    scorer = AnswerScorer(llm)
    scorer.likeliest_tokens(states)
    runs = []
    copied = []
    llm.layers[0].register_forward_hook(lambda *_: runs.append(1))
    monkeypatch.setattr(torch.Tensor, "cpu", lambda values: copied.append(values.shape) or values)
    assert scorer.scores(states, [answers])[0][0].tolist() == pytest.approx(expected, abs=1e-4)
    assert (runs, copied) == ([], [(3, 5)])


def test_an_assistants_turn_that_has_begun_goes_on():
    model = tiny.model()
    tokenizer = sentencepiece()
    chats = [
        [{"role": "user", "content": text}, {"role": "assistant", "content": "Answer:"}]
        for text in FRAME.text
    ]
    flags = {"answers": {"a": " Yes", "b": " No"}, "split_column": "split", **QUIET}
    found = probe(FRAME.assign(text=chats), llm=model, tokenizer=tokenizer, **flags)
    texts = [[f"[INST] {text} [/INST] Answer: {a}" for a in ("Yes", "No")] for text in TEXTS[:8]]
    assert found.causal.gap == pytest.approx(whole_gap(model, tokenizer, texts), abs=1e-4)


def test_an_answer_that_would_be_glued_on_needs_a_flag(llama):
    flags = {"llm": llama, "dataset": labelled("ab" * 10), "answers": {"a": "s", "b": "ed"}}
    with pytest.raises(InputError, match=r"no space .* --data\.answers_are_endings"):
        plan_of(template="{text} walk", **flags)
    assert len(plan_of(template="{text} walk", answers_are_endings=True, **flags).prompts) == 20
    assert len(plan_of(template="{text} 答案是", **flags).prompts) == 20


def test_a_cut_leaves_room_for_the_answer_or_the_row_is_left_out():
    llm = tiny.save("llm", "gpt2", n_positions=30)
    frame = FRAME.assign(text=[TEXTS[0] * 9, *TEXTS[1:24]])
    flags = {"llm": llm, "answers": {"a": " in", "b": " xqzj"}, "split_column": "split", **QUIET}
    assert probe(frame, template="{text} So", **flags).n_test == 8
    (left_out,) = probe(frame, **flags).data.left_out
    assert left_out.count == 1
    assert "where its answer follows" in left_out.reason


def test_test_and_predict_read_where_fit_did_after_a_trailing_space(fit, command):
    FRAME.to_csv("a.csv")
    answers = '--data.answers={a: "in", b: "is"}'
    run = fit("--data.dataset=a.csv", "--data.template={text} It ", answers, "--data.folds=none")
    test, _, logits = scores(run)
    assert scores(command("test", "--ckpt_path", run))[2] == pytest.approx(logits)
    folder = command("predict", "--ckpt_path", run, "--data.dataset=a.csv", "--layer=1")
    found = pd.read_csv(folder / "predictions.csv")["probability"][test]
    assert found.tolist() == pytest.approx(1 / (1 + np.exp(-logits[1])))


def test_quoted_texts_reach_their_setting_and_survive_the_config(fit, command):
    answers = {"a": " Yes", "b": " True", "c": " 3", "d": " null", "e": " [1]", "f": " a: b"}
    typed = yaml.safe_dump(answers, default_flow_style=True, default_style='"')
    run = fit("--data.dataset", labelled("abcdef" * 5), "--data.answers", typed)
    again = command("fit", "--config", run / "config.yaml")
    assert load(run).settings.answers == load(again).settings.answers == answers


@pytest.mark.parametrize("command", [probe, trace])
def test_answers_are_not_scored_where_the_llms_next_token_opens_its_reasoning(command):
    tokenizer = copy.deepcopy(tiny.tokenizer())
    tokenizer.add_tokens("<think>")
    tokenizer.chat_template = "{{ messages[0].content }}<a>"
    model = tiny.model("phi3", vocab_size=len(tokenizer))
    model.lm_head.bias = torch.nn.Parameter(torch.zeros(len(tokenizer)))
    rows = {"text": [f"{n} {verb}" for n in range(10) for verb in ("is", "of")]}
    rows |= {"label": ["a", "b"] * 10, "pair": [n // 2 for n in range(20)]}
    flags = {"answers": {"a": " in", "b": " of"}, "groups": "pair", "chat_template": True}
    flags |= {"llm": model, "tokenizer": tokenizer, "progress": False}
    assert command(rows, **flags).n_test == 20
    model.lm_head.bias.data[-1] = 100
    with pytest.raises(InputError, match=r"begins to reason.*--data\.chat_arguments"):
        command(rows, **flags)
