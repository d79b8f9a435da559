"""`probe`, `load` and `hidden_states`."""

import copy
import logging
import signal
import subprocess
import sys

import datasets
import numpy as np
import pandas as pd
import peft
import pytest
import torch

from cd_lightning import InputError, hidden_states, load, probe
from tests import tiny
from tests.oracles import plain_states, relative_error
from tests.run_folders import assert_equals_sklearn, scores
from tests.tables import facts, write_csv

TEXTS, LABELS, CITIES = map(list, zip(*facts(80), strict=True))
FRAME = pd.DataFrame({"text": TEXTS, "label": LABELS, "city": CITIES})
QUIET = {"progress": False, "device": "cpu"}
BY_ROW = {"groups": "none", **QUIET}


def borrowed(model, texts=TEXTS[:20], **options):
    return hidden_states(texts, llm=model, tokenizer=tiny.tokenizer(), **QUIET, **options)


def test_probe_gives_the_command_lines_result_and_writes_only_the_cache(
    llama, fit, tmp_path, capfd
):
    result = probe(TEXTS, LABELS, groups=CITIES, llm=llama, l2=2, seed=4, **QUIET)
    assert [path.name for path in tmp_path.iterdir()] == ["cache"]
    printed = capfd.readouterr()
    assert (printed.out, "%|" in printed.err) == ("", False)
    flags = ["--data.group_column", "city", "--model.l2", 2, "--data.seed", 4]
    run = load(fit("--data.dataset", write_csv("a.csv", list(FRAME), facts(80)), *flags))
    assert (result.curves, result.points) == (run.curves, run.points)
    assert torch.equal(result.weight, run.weight)


def test_a_saved_result_is_loaded_whole_and_its_probes_serve_the_command_line(llama, command):
    result = probe(TEXTS, LABELS, llm=llama, root_dir="mine", folds="none", **BY_ROW)
    assert load(result.folder) == result
    assert_equals_sklearn(result.folder, tiny.states(TEXTS), LABELS)
    test, _, logits = scores(result.folder)
    found = hidden_states(TEXTS, llm=llama, **QUIET)[test, 2] @ result.weight[2].T + result.bias[2]
    assert found[:, 0].numpy() == pytest.approx(logits[2], abs=1e-4)
    other = write_csv("a.csv", list(FRAME), facts(100))
    transfer = load(command("test", "--ckpt_path", result.folder, "--data.dataset", other)).transfer
    assert transfer.seen_prompts == result.n_train
    with pytest.raises(SystemExit, match="only in memory"):
        command("test", "--ckpt_path", result.folder)


def test_options_may_be_numpys_numbers_and_columns_may_be_numbered(llama):
    numbers = {"max_tokens": 30, "limit": 60, "seed": 1, "folds": 2, "positive_label": 0}
    options = {name: np.int64(value) for name, value in numbers.items()}
    frame = pd.DataFrame(facts(80))
    l2 = np.logspace(0, 1, 2)
    result = probe(frame, text_column=0, label_column=1, l2=l2, llm=llama, root_dir=".", **options)
    assert load(result.folder) == result


def test_rows_come_in_any_container(llama):
    expected = probe(TEXTS, LABELS, llm=llama, **BY_ROW).curves
    shuffled_index = FRAME.set_axis(range(80, 0, -1))
    for arguments in (
        [shuffled_index],
        [shuffled_index.text, shuffled_index.label.astype(bool)],
        [FRAME.rename(columns={"label": "mine"}), "mine"],
        [FRAME.assign(label="x"), np.array(LABELS, dtype=float)],
        [np.array(TEXTS), torch.tensor(LABELS)],
        [iter(TEXTS), list(torch.tensor(LABELS))],
        [datasets.Dataset.from_pandas(FRAME[::-1]).select(range(79, -1, -1))],
        [FRAME.to_dict("records")],
        [{"text": tuple(TEXTS), "label": np.array(LABELS)}],
        [write_csv("a.csv", list(FRAME), facts(80))],
    ):
        assert probe(*arguments, llm=llama, **BY_ROW).curves == expected


def test_missing_values_are_counted_and_warned_of(llama, caplog):
    result = probe([None, np.nan, "x", *TEXTS], [0, 1, pd.NA, *LABELS], llm=llama, **BY_ROW)
    assert [each.first for each in result.data.left_out] == [["row 0", "row 1"], ["row 2"]]
    assert "Left out 3 rows" in caplog.text


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ([TEXTS, LABELS[1:]], {}, "80 texts, but 79 labels"),
        ([TEXTS], {}, "no labels"),
        (["One text", LABELS], {}, "one string"),
        ([set(TEXTS), LABELS], {}, "texts is a set"),
        ([FRAME.text, FRAME.label[::-1]], {}, "differ in their index"),
        ([TEXTS, [[0, 1]] * 80], {}, "holds a list"),
        ([TEXTS, LABELS], {"poolign": "mean"}, "Did you mean pooling"),
        ([TEXTS, LABELS], {"label_column": "y"}, "either labels or label_column"),
        ([TEXTS, LABELS], {"llm": 7}, "llm is a int"),
        ([TEXTS, LABELS], {"llm": torch.nn.Sequential(tiny.model())}, "llm is a Sequential"),
        ([TEXTS, LABELS], {"llm": tiny.model()}, "needs its tokenizer"),
        ([TEXTS, LABELS], {"device": "tpu9"}, "no device tpu9"),
    ],
)
def test_a_mistake_is_refused(arguments, options, message):
    with pytest.raises(InputError, match=message):
        probe(*arguments, **{"llm": "./not-there", **QUIET, **options})


def test_hidden_states_are_the_plain_ones_in_the_order_given(llama, device):
    texts = [*TEXTS[:9], "{text}", "", TEXTS[0]]
    options = {"site": "residual", "pooling": "mean"}
    found = hidden_states(texts, llm=llama, device=device, dtype="float32", **options)
    assert relative_error(found, tiny.states(texts, **options)) < 1e-4
    found = hidden_states(FRAME[:5], llm=llama, template="{city}: {text}", **QUIET)
    assert relative_error(found, tiny.states(FRAME.city[:5] + ": " + FRAME.text[:5])) < 1e-4
    with pytest.raises(InputError, match="row 1 is None"):
        hidden_states(["a", None], llm=llama)


def snapshot(model, tokenizer):
    modules = [
        (each.training, len(each._forward_hooks), len(each._forward_pre_hooks), set(vars(each)))
        for each in model.modules()
    ]
    weights = [(each.tolist(), each.requires_grad, each.grad) for each in model.parameters()]
    settings = model.config.to_dict(), model.config._attn_implementation
    process = torch.get_rng_state().tolist(), logging.getLogger("lightning.pytorch").level
    return modules, weights, settings, process, tokenizer.backend_tokenizer.to_str()


def test_a_model_in_memory_is_left_as_it_was_found(llama):
    model = tiny.model(attention_dropout=0.5).train()
    tokenizer = copy.deepcopy(tiny.tokenizer())
    model.model.layers[1].eval().requires_grad_(False)
    tokenizer.backend_tokenizer.enable_truncation(5)
    before = snapshot(model, tokenizer)
    result = probe(TEXTS, LABELS, llm=model, tokenizer=tokenizer, root_dir=".", **BY_ROW)
    assert snapshot(model, tokenizer) == before
    assert_equals_sklearn(result.folder, tiny.states(TEXTS), LABELS)
    with pytest.raises(InputError, match="dtype cannot be chosen"):
        borrowed(model, dtype="bfloat16")


def test_an_interrupt_reaches_the_caller_and_leaves_all_as_it_was():
    def interrupt(*_):
        raise KeyboardInterrupt

    model = tiny.model().train()
    handler = signal.getsignal(signal.SIGINT)
    model.model.layers[1].register_forward_pre_hook(interrupt)
    before = snapshot(model, tiny.tokenizer())
    with pytest.raises(KeyboardInterrupt):
        probe(TEXTS, LABELS, llm=model, tokenizer=tiny.tokenizer(), **BY_ROW)
    assert (snapshot(model, tiny.tokenizer()), signal.getsignal(signal.SIGINT)) == (before, handler)


@pytest.mark.parametrize("family", ["bert", "t5", "gemma3", "gpt2"])
def test_any_family_can_be_in_memory(family):
    model = tiny.model(family)
    ids = tiny.tokenizer()(TEXTS[:20])["input_ids"]
    assert relative_error(borrowed(model, pooling="last"), plain_states(model, ids)) < 1e-4


def test_a_model_in_memory_is_cached_until_it_changes(tmp_path):
    model = tiny.model()
    options = {"tokenizer": tiny.tokenizer(), **QUIET}

    def computed():
        return probe(TEXTS, LABELS, llm=model, groups=CITIES, **options).extraction.computed

    assert [computed(), computed()] == [80, 0]
    model.model.embed_tokens.weight.data[-1] += 1  # Of a token that few prompts have.
    assert computed() == 80
    model.model.layers[0].register_forward_hook(lambda *_: None)
    assert [computed(), computed()] == [80, 80]
    assert not list(tmp_path.glob("cache/scratch/*"))


ADAPTERS = {
    "lora": peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, lora_dropout=0.5),
    "prompt": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4),
    "prefix": peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4),
}


@pytest.mark.parametrize("kind", ADAPTERS)
def test_a_peft_model_gives_the_states_of_its_own_forward_pass(kind):
    model = peft.get_peft_model(tiny.model(), ADAPTERS[kind]).train()
    before = snapshot(model, tiny.tokenizer())
    found = borrowed(model)
    assert snapshot(model, tiny.tokenizer()) == before
    with model.disable_adapter():
        assert relative_error(borrowed(model), tiny.states(TEXTS[:20])) < 1e-4
    seen = []
    for layer in model.eval().get_base_model().model.layers:
        layer.mlp.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0, -1]))
    for ids in tiny.tokenizer()(TEXTS[:20])["input_ids"]:
        model(input_ids=torch.tensor([ids]), attention_mask=torch.ones(1, len(ids)))
    assert relative_error(found, torch.stack(seen).detach().view(20, 3, -1)) < 1e-4
    assert relative_error(found, tiny.states(TEXTS[:20])) > 1e-2


def imported_by(code):
    script = f"import sys; {code}; print(*sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    return set(done.stdout.split())


def test_importing_the_package_and_its_loader_imports_nothing_slow():
    slow = {"torch", "lightning", "transformers", "pandas", "matplotlib", "datasets", "scipy"}
    assert not imported_by("from cd_lightning import load, Result, InputError") & slow


def test_the_command_line_imports_nothing_slow_beyond_lightning():
    added = imported_by(
        "import lightning.pytorch.cli; known = set(sys.modules); import cd_lightning.cli.fit; "
        "[sys.modules.pop(name) for name in known if name != 'sys']"
    )
    slow = {
        "torch",
        "transformers",
        "pandas",
        "pyarrow",
        "datasets",
        "sklearn",
        "pydantic",
        "scipy",
    }
    assert "cd_lightning.module" in added
    assert not {name.partition(".")[0] for name in added} & slow
