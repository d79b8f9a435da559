import inspect
import json
import os
from functools import partial

import pytest
import yaml

from cd_lightning import HiddenStateDataModule, LayerProbes
from cd_lightning.cli import main
from cd_lightning.data.catalogue import CATALOGUE, JUDGE
from cd_lightning.datamodule import LOADER_OPTIONS
from tests import tiny
from tests.conftest import ROOT
from tests.oracles import plain_states
from tests.processes import finished, start
from tests.run_folders import assert_equals_sklearn, faults, plan_of, results, rows_of, scores

SMALL = ("--data.limit", 60)


def test_fit_equals_the_plain_pass_and_scikit_learn(fit, llama_truth, device):
    folder = fit("--model.l2", 2, "--trainer.accelerator", device.type, "--data.dtype", "float32")
    assert_equals_sklearn(folder, *llama_truth, l2=2)
    run = results(folder)
    assert run["training"]["converged"] == [True] * 3
    assert faults(folder) == []


def test_the_same_command_again_computes_nothing_and_gives_the_same_numbers(fit):
    cold = fit(*SMALL)
    warm = fit(*SMALL)
    assert [results(each)["extraction"]["computed"] for each in (cold, warm)] == [60, 0]
    for file in ("layers.csv", "test_scores.csv"):
        assert (cold / file).read_bytes() == (warm / file).read_bytes()


def test_the_saved_config_repeats_the_run(fit):
    first = fit(*SMALL, "--seed_everything", 5, "--data.template", "Q: {text}", "--model.l2", 3)
    again = fit("--config", first / "config.yaml", llm=None)
    assert results(again)["settings"] == results(first)["settings"]
    assert (again / "test_scores.csv").read_bytes() == (first / "test_scores.csv").read_bytes()


def test_another_seed_or_penalty_gives_another_split_from_the_same_states(fit):
    fit = partial(fit, "--data.folds=none")
    first = fit()
    second = fit("--seed_everything", 1, "--model.l2", 5, "--data.dtype", "float32")
    assert results(second)["extraction"]["computed"] == 0
    assert set(scores(first)[0]) != set(scores(second)[0])
    assert set(scores(fit("--seed_everything", 7, "--data.seed", 1))[0]) == set(scores(second)[0])


def test_twins_stay_together_unless_the_split_is_by_row(fit):
    def has_both_twins(folder):
        ids = set(scores(folder)[0])
        return all(row ^ 1 in ids for row in ids)

    assert has_both_twins(fit("--data.folds=none"))
    assert not has_both_twins(fit("--data.folds=none", "--data.group_column", "none"))


@pytest.mark.parametrize("template", ["{text}", "{text}: true", "[{text}]", '{"a": "{text}"} # b'])
def test_a_template_that_looks_like_yaml_stays_text(template, fit):
    folder = fit(*SMALL, "--data.template", template)
    assert results(folder)["settings"]["template"] == template
    assert yaml.safe_load((folder / "config.yaml").read_text())["data"]["template"] == template


def test_the_shipped_config_runs_on_an_18_layer_gemma(fit, paper_data, tmp_path):
    gemma = tiny.save(tmp_path / "gemma", "gemma", num_hidden_layers=18)
    config = ROOT / "configs/gemma2b_stsa.yaml"
    assert "fit --config configs/gemma2b_stsa.yaml" in (ROOT / "README.md").read_text()
    assert yaml.safe_load(config.read_text())["data"]["llm"] == "google/gemma-2b"
    # The fixture puts --data.llm ahead of --config, where Lightning alone would let it lose.
    run = results(
        fit("--config", config, "--data.data_dir", paper_data, "--data.limit", 200, llm=gemma)
    )
    assert (run["llm"], run["dataset"], run["n_layers"]) == (gemma, "stsa", 18)
    assert all(run["training"]["converged"])


def test_a_papers_dataset_is_probed_with_its_prompt(fit, paper_data, monkeypatch):
    monkeypatch.setenv("CD_LIGHTNING_DATA", str(paper_data))
    rows = rows_of("coinflip", data_dir=paper_data)
    texts = [CATALOGUE["coinflip"].template.format(text=row.text) for row in rows]
    states = plain_states(tiny.model(), tiny.tokenizer()(texts)["input_ids"])
    assert_equals_sklearn(fit("--data.dataset", "coinflip"), states, [row.label for row in rows])


def test_concept_depth_is_there_whatever_callbacks_a_config_lists(fit, tmp_path):
    callbacks = [{"class_path": "EarlyStopping", "init_args": {"monitor": "objective"}}]
    (tmp_path / "mine.yaml").write_text(json.dumps({"trainer": {"callbacks": callbacks}}))
    assert results(fit(*SMALL, "--config", "mine.yaml"))["peak"] is not None


def test_an_injected_optimizer_reaches_the_same_optimum(fit, llama_truth):
    optimizer = ["--model.optimizer", "torch.optim.Adam", "--model.optimizer.lr", 0.05]
    folder = fit(*optimizer, "--model.l2", 30, "--trainer.enable_checkpointing", "false")
    assert results(folder)["settings"]["optimizer"] == "Adam"
    assert_equals_sklearn(folder, *llama_truth, l2=30)


def test_a_layer_that_sees_only_the_last_token_is_flagged(fit, tmp_path):
    run = results(folder := fit(*SMALL, llm=tiny.save(tmp_path / "pythia", "gpt_neox")))
    assert faults(folder) == ["constant_layer"]
    assert run["state_scale"][0] == 0 < run["state_scale"][1]


def test_an_encoder_is_pooled_by_the_mean_unless_told_otherwise(fit, tmp_path):
    bert = tiny.save(tmp_path / "bert", "bert")
    rows = rows_of("geography")
    prompts = tiny.tokenizer()([JUDGE.format(text=row.text) for row in rows])["input_ids"]
    states = plain_states(tiny.model("bert"), prompts, pooling="mean")
    assert_equals_sklearn(fit(llm=bert), states, [row.label for row in rows])
    run = results(fit(*SMALL, "--data.pooling", "last", llm=bert))
    assert (run["settings"]["pooling"], run["extraction"]["computed"]) == ("last", 60)


def test_cut_texts_are_counted_and_those_cut_alike_stay_on_one_side(fit, llama, tmp_path, capsys):
    flags = {"template": "{text}?", "group_column": "none", "max_tokens": 9}
    folder = fit(*(f"--data.{name}={value}" for name, value in flags.items()))
    rows = rows_of("geography")
    long = sum(len(ids) > 9 for ids in tiny.tokenizer()([f"{row.text}?" for row in rows]).input_ids)
    assert results(folder)["n_truncated"] == long > 0
    assert f"{long} of {len(rows)} texts were cut" in capsys.readouterr().out
    prompts = plan_of(llm=llama, **flags).prompts
    test = set(scores(folder)[0])
    assert len(set(prompts.values())) < len(rows)
    assert not {prompts[row] for row in test} & {prompts[row] for row in prompts.keys() - test}


@pytest.mark.parametrize(
    ("gigabytes", "folds", "warnings"),
    [(2e-3, "none", []), (4e-3, "auto", []), (1e-5, "auto", ["over_budget"])],
)
def test_states_beyond_the_budget_stream_to_the_same_result(
    gigabytes, folds, warnings, fit, llama_truth
):
    folder = fit("--data.memory_gb", gigabytes, "--data.folds", folds)
    assert_equals_sklearn(folder, *llama_truth)
    assert faults(folder) == warnings


@pytest.mark.parametrize(
    "device_map", ["auto", '{"embed_tokens": "cpu", "layers": "disk", "norm": "cpu"}']
)
def test_a_device_map_is_a_name_or_a_mapping(device_map, fit, llama_truth):
    assert_equals_sklearn(fit("--data.device_map", device_map), *llama_truth)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--trainer.limit_train_batches 0.5", "limit_train_batches .* --data.limit"),
        ("--trainer.limit_train_batches 3", "limit_train_batches .* --data.limit"),
        ("--trainer.overfit_batches 2", "overfit_batches .* --data.limit"),
        ("--trainer.fast_dev_run true", "fast_dev_run .* --data.limit"),
        ("--trainer.gradient_clip_val 1", "gradient_clip_val .* --model.l2"),
        ("--trainer.accumulate_grad_batches 2", "accumulate_grad_batches"),
        ("--trainer.precision bf16-mixed", "precision .* --data.dtype"),
        ("--trainer.precision bf16-true", "precision .* --data.dtype"),
        ("--trainer.callbacks WeightAveraging", "averaging callback"),
        ("--trainer.max_epochs 0", "max_epochs"),
        ("--trainer.strategy fsdp", "strategy .* --data.device_map"),
        ("--trainer.strategy FSDPStrategy", "strategy .* --data.device_map"),
        ("--trainer.strategy deepspeed_stage_3", "strategy .* --data.device_map"),
        ("--trainer.strategy.class_path DeepSpeedStrategy", "strategy .* --data.device_map"),
        ("--trainer.strategy nonsense", "Lightning refuses"),
        ("--data.device_map auto --trainer.devices 2", "room for one rank"),
        ('--data.device_map {"model.layers":"cpu"}', "no device to embed_tokens.* layers, norm"),
        ("--data.site mpl", "no site 'mpl'"),
        ("--data.chat_template true", "no chat template"),
        ("--data.max_tokens 0", "--data.max_tokens is 0"),
        ("--data.max_tokens 3", "no room for the text"),
        ("--data.memory_gb -1", "--data.memory_gb is -1"),
        ("--model.l2 0", "--model.l2 is 0"),
        ("--model.l2 -1", "--model.l2 is -1"),
        ("--model.optimizer torch.optim.SGD --model.optimizer.weight_decay 1", "--model.l2"),
        ("--model.optimizer torch.optim.SGD --model.optimizer.lr -1", "--model.optimizer"),
        ("--data.template none", "has no {text}"),
        ("--data.test_size 20", "--data.test_size is 20"),
        ("--data.limit 0", "--data.limit is 0"),
        ("--data.limit 3", "without both labels"),
        ("--data.seed -1", "--data.seed is -1"),
        ("--seed_everything -1", "--seed_everything is -1"),
        ("--data.dataset reviews.csv", "no file .*reviews.csv"),
        ("--data.revision v2", "no revisions"),
        ("--ckpt_path nowhere", "no checkpoint at"),
        (f"--ckpt_path {os.devnull}", "no checkpoint at"),
    ],
)
def test_a_mistake_is_refused_before_the_llm_runs(flags, message, fit, tmp_path):
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        fit(*flags.split())
    assert not list(tmp_path.glob("cache/states"))
    assert not list(tmp_path.glob("lightning_logs/*"))


def test_help_explains_every_flag(capsys):
    with pytest.raises(SystemExit):
        main(["fit", "--help", "all"])
    text = " ".join(capsys.readouterr().out.split())
    reference = (ROOT / "docs/reference/command-line.md").read_text()
    for prefix, kind in (("data", HiddenStateDataModule), ("model", LayerProbes)):
        for name in inspect.signature(kind).parameters.keys() - LOADER_OPTIONS:
            explanation = text.split(f" --{prefix}.{name} ")[1].split("(type:")[0]
            assert len(explanation.split()) > 5, name
            assert f"`--{prefix}.{name}`" in reference


def test_a_run_prints_30_lines_that_end_in_its_answer_and_nothing_from_libraries(llama, tmp_path):
    done = finished(start(llama))
    folder = tmp_path / "lightning_logs/version_0"
    assert done.stderr == ""
    assert len(done.stdout.splitlines()) <= 30
    before, answer = done.stdout.split("\n\n")
    assert f"Saved in {folder}" in before
    assert answer.split() == results(folder)["verdict"]["sentence"].split()


@pytest.mark.filterwarnings("ignore:The `srun` command")
@pytest.mark.parametrize("more", [{}, {"SLURM_NTASKS_PER_NODE": "1"}])
def test_more_devices_than_a_slurm_job_has_tasks_are_refused(more, fit, monkeypatch):
    job = {"NTASKS": 1, "JOB_NAME": "probes", "PROCID": 0, "LOCALID": 0, "NODEID": 0}
    for name, value in ({f"SLURM_{name}": each for name, each in job.items()} | more).items():
        monkeypatch.setenv(name, str(value))
    with pytest.raises(SystemExit, match=r"4 ranks, but .* 1 task.*--ntasks-per-node=4"):
        fit("--trainer.devices", 4)
