"""Sites against the model's own hidden states, on architectures whose names mislead."""

import pickle

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model

from benchmarks.architectures import TEXTS, outcomes
from cd_lightning import InputError, hidden_states
from tests import tiny
from tests.oracles import plain_states, relative_error

IDS = tiny.tokenizer()(TEXTS)["input_ids"]


def states(model, **flags):
    return hidden_states(TEXTS, llm=model, tokenizer=tiny.tokenizer(), progress=False, **flags)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # DeBERTa's code uses torch.jit.
@pytest.mark.parametrize(
    "name",
    ["xlm", "deberta-v2", "longformer", "granitemoehybrid", "gemma3n_text", "recurrent_gemma"],
)
def test_both_sites_equal_the_models_own_pass(name):
    assert outcomes(name) == ["right", "right"]


def test_a_residual_that_no_module_gives_is_refused():
    class Doubling(transformers.LlamaModel):
        def forward(self, **given):
            output = super().forward(**given)
            output.hidden_states = [2 * each for each in output.hidden_states or ()]
            return output

    with pytest.raises(InputError, match="No module of Doubling gives the hidden states"):
        states(Doubling(tiny.config()), site="residual")


@pytest.mark.parametrize("wrap", [lambda m: m, lambda m: get_peft_model(m, LoraConfig())])
def test_a_site_with_a_vector_per_head_is_refused_under_any_wrapper(wrap):
    with pytest.raises(InputError, match="one vector of one width per token"):
        states(wrap(tiny.model("qwen3")), site="q_norm")


def test_a_layer_that_runs_twice_is_refused():
    model = tiny.model()
    model.model.layers[2] = model.model.layers[1]
    with pytest.raises(InputError, match="does not run once in every layer"):
        states(model)


def test_layers_that_were_cut_off_in_memory_are_not_counted():
    model = tiny.model()
    model.model.layers = model.model.layers[:2]
    assert relative_error(states(model), plain_states(tiny.model(), IDS)[:, :2]) < 1e-4


def test_a_model_in_double_precision_is_read():
    found = states(tiny.model().double())
    assert found.dtype == torch.float64
    assert relative_error(found, plain_states(tiny.model(), IDS)) < 1e-4


def test_the_trial_leaves_no_hook_and_the_model_still_gives_its_hidden_states():
    model = tiny.model()
    states(model, site="residual")
    assert pickle.dumps(model)  # transformers' own hooks cannot be pickled.
    assert len(model(torch.tensor(IDS[:1]), output_hidden_states=True).hidden_states) == 4
