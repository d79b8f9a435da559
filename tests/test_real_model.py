"""SmolLM2-135M on the paper's data."""

import random

import pytest
import torch
import transformers

from cd_lightning import HiddenStateDataModule, probe
from cd_lightning.llm.passes.tree import build_tree
from tests import tiny
from tests.oracles import plain_states, plain_token_scores, relative_error
from tests.run_folders import assert_equals_sklearn, plan_of, results

pytestmark = pytest.mark.real

LLM = "HuggingFaceTB/SmolLM2-135M"


def test_cities_and_its_negation(fit, command, paper_data, extra_data):
    flags = ["--data.dataset", "cities", "--data.data_dir", paper_data]
    folder = fit(*flags, llm=None)
    run = results(folder)
    accuracy = run["accuracy"]
    assert (run["n_layers"], run["n_train"], run["n_test"]) == (30, 1496, 1496)
    assert max(accuracy[:9]) < 0.72
    assert accuracy[9] - accuracy[8] > 0.1
    assert 0.89 <= max(accuracy) <= 0.94
    assert run["warnings"] == []
    assert run["concept_depth"]["interval"] == [7, 9]
    assert max(*run["control_accuracy"], run["baselines"]["text"]) < 0.6

    plan = plan_of(dataset="cities", data_dir=paper_data)
    rows = sorted(plan.split.test, key=lambda row: row.id)
    texts = [f"Judge the statement is True or False. {row.text}" for row in rows]
    prompts = transformers.AutoTokenizer.from_pretrained(LLM)(texts)["input_ids"]
    spent = run["extraction"]["tokens"] + run["extraction"]["check_tokens"]
    assert spent <= 0.3 * sum(map(len, prompts))

    states = plan.extractor.cache.read([tuple(prompt) for prompt in prompts])[:, :].transpose(0, 1)
    model = transformers.AutoModelForCausalLM.from_pretrained(LLM, dtype=torch.float32)
    some = random.Random(0).sample(range(len(rows)), 12)
    assert relative_error(states[some], plain_states(model, [prompts[i] for i in some])) < 1e-4
    assert_equals_sklearn(folder, states, [row.label for row in rows], step=14)
    papers = ["--model.standardize=false", "--model.class_weight=null", "--model.statistics=false"]
    raw = fit(*flags, *papers, "--data.folds=none", llm=None)
    assert_equals_sklearn(raw, states, [row.label for row in rows], standardize=False, step=7)

    flags = ["--data.dataset", extra_data / "neg_cities.csv", "--data.limit", 100]
    negated = results(command("test", "--ckpt_path", folder, *flags))
    assert negated["transfer"]["seen_prompts"] == 0 < negated["transfer"]["seen_groups"]
    assert negated["transfer"]["n_held_out"] == negated["n_test"] == 100
    assert negated["auc"][11] < 0.3


def test_a_fifth_of_strategyqas_tokens_is_enough(paper_data):
    prompts = list(plan_of(dataset="strategyqa", data_dir=paper_data).prompts.values())
    assert len(build_tree(prompts)) <= 0.2 * sum(map(len, prompts))
    # A sample shares less, so it is the harder case. The tokens do not depend on the weights.
    tokenizer = transformers.AutoTokenizer.from_pretrained(LLM)
    tokenizer.save_pretrained(tiny.save("llm", vocab_size=len(tokenizer)))
    data = HiddenStateDataModule(llm="llm", dataset="strategyqa", data_dir=paper_data, limit=150)
    data.setup("fit")
    spent = (
        data.extract().coverage.extraction.tokens + data.extract().coverage.extraction.check_tokens
    )
    assert spent <= 0.2 * sum(map(len, data.plan.prompts.values()))


def test_the_default_datasets_curve_rises_clearly(fit):
    run = results(fit("--data.limit", 400, llm=None))
    assert (run["llm"], run["dataset"]) == (LLM, "geography")
    assert max(run["accuracy"][:5]) < 0.6
    assert min(run["accuracy"][12:]) > 0.85


def test_agreement_is_read_early_and_used_late(command):
    flags = ["--config", "agreement", "--data.limit", 120, "--data.group_column", "none"]
    run = results(command("fit", *flags))
    assert run["concept_depth"]["depth"] < 0.5
    assert (
        run["causal"]["used_from"]["layer"] in (26, 27),
        run["causal"]["own_accuracy"] > 0.9,
    ) == (True, True)
    assert max(run["causal"]["effect"][:26]) < 0.1 > max(run["causal"]["random_effect"])


def test_token_scores_come_from_the_fast_path_and_equal_plain_hooks(caplog):
    model = transformers.AutoModelForCausalLM.from_pretrained(LLM, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(LLM)
    options = {"llm": model, "tokenizer": tokenizer, "progress": False, "device": "cpu"}
    small = {"limit": 24, "folds": None, "statistics": False, "template": "{text}"}
    result = probe("geography", pooling="mean", **small, **options)
    texts = [f"We left early. The city of {city} is in Peru." for city in ("Lima", "Oslo", "Köln")]
    table = result.token_scores([*texts, "It rained."], **options)
    for row, ids in enumerate(tokenizer(texts)["input_ids"]):
        found = table[table.row == row].score.to_numpy().reshape(len(ids), 30).T
        assert found == pytest.approx(plain_token_scores(model, ids, result), abs=2e-3)
    assert "off by" not in caplog.text
