"""The references that tests compare with: the plain forward pass, and scikit-learn.

Neither uses the package.
"""

import warnings
from contextlib import nullcontext

import numpy as np
import torch
import transformers
from scipy.special import logsumexp
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler
from threadpoolctl import ThreadpoolController

_THREADS = ThreadpoolController()  # Finding the libraries takes longer than most fits.
# Each family's list of layers, and the norm whose output is the feed-forward block's input.
_LAYERS_AND_NORM = {
    "gemma2": ("model.layers", "pre_feedforward_layernorm"),
    "gpt2": ("transformer.h", "ln_2"),
    "gpt_neox": ("gpt_neox.layers", "post_attention_layernorm"),
    "opt": ("model.decoder.layers", "final_layer_norm"),
    "bloom": ("transformer.h", "post_attention_layernorm"),
    "lfm2": ("model.layers", "ffn_norm"),
    "mamba": ("backbone.layers", None),
    "bert": ("bert.encoder.layer", "attention.output.LayerNorm"),
    "roberta": ("roberta.encoder.layer", "attention.output.LayerNorm"),
    "t5": ("encoder.block", "layer.1.layer_norm"),
    "gemma3_text": ("model.layers", "pre_feedforward_layernorm"),
    "gemma3": ("model.language_model.layers", "pre_feedforward_layernorm"),
    "llava": ("model.language_model.layers", "post_attention_layernorm"),
    "mistral3": ("model.language_model.layers", "post_attention_layernorm"),
}
_AS_IN_LLAMA = ("model.layers", "post_attention_layernorm")
POOLINGS = {
    "last": lambda values: values[-1],
    "first": lambda values: values[0],
    "mean": lambda values: values.mean(0),
    "max": lambda values: values.amax(0),
}
_READS = POOLINGS | {"each": lambda values: values}


def plain_states(model, prompts, site="mlp_input", pooling="last", spans=None):
    """The states, [prompts, layers, width], from one prompt at a time through the whole model.

    `spans` has, for each prompt, the positions to pool. By default all are pooled.
    """
    found = []
    for number, prompt in enumerate(prompts):
        span = slice(None) if spans is None else spans[number]
        found.append(states_of_equal_lengths(model, [prompt], site, pooling, span))
    return torch.cat(found)


def plain_token_scores(model, ids, result):
    """A run's probes on every token's plain state: [layers, tokens]."""
    states = plain_states(model, [list(ids)], result.settings.site, "each")[0].double()
    weight = result.weight[:, 0].double()
    return (torch.einsum("ltw,lw->lt", states, weight) + result.bias).numpy()


@torch.no_grad()
def states_of_equal_lengths(model, prompts, site="mlp_input", pooling="last", span=slice(None)):
    """The states, [prompts, layers, width], from one pass that needs no padding and no mask."""
    family = model.config.model_type
    layers, norm = _LAYERS_AND_NORM.get(family, _AS_IN_LLAMA)
    seen = []
    hooks = []

    def keep(values):
        values = values[0] if isinstance(values, tuple) else values
        values = values.reshape(len(prompts), -1, values.shape[-1]).float()
        seen.append(torch.stack([_READS[pooling](each[span]) for each in values]))

    for layer in model.get_submodule(layers):
        if (family, site) == ("olmo2", "mlp_input"):  # It has no norm there.
            hooks.append(layer.mlp.up_proj.register_forward_hook(lambda _, i, o: keep(i)))
        else:
            module = layer.get_submodule({"mlp_input": norm, "residual": ""}.get(site, site))
            hooks.append(module.register_forward_hook(lambda _, i, o: keep(o)))
    ids = torch.tensor(prompts, device=model.device)
    decoder_input = {"decoder_input_ids": ids[:, :1]} if family == "t5" else {}
    model(input_ids=ids, **decoder_input)
    for hook in hooks:
        hook.remove()
    return torch.stack(seen, 1).cpu()


@torch.no_grad()
def answer_scores(model, ids, answers, edit=None):
    """Each answer's log-probability after the prompt `ids`.

    `edit` is (layer, positions, vector): the vector is added to that layer's output there.
    """

    def add(_, __, output):
        _, positions, vector = edit
        values = (output[0] if isinstance(output, tuple) else output).clone()
        values[0, positions] += vector.to(values.device)
        return (values, *output[1:]) if isinstance(output, tuple) else values

    path, _ = _LAYERS_AND_NORM.get(model.config.model_type, _AS_IN_LLAMA)
    layers = model.get_submodule(path)
    scores = []
    with layers[edit[0]].register_forward_hook(add) if edit else nullcontext():
        for answer in answers:
            tokens = torch.tensor([[*ids, *answer]], device=model.device)
            logits = model(input_ids=tokens).logits[0].cpu()
            log_probs = logits.log_softmax(-1)[len(ids) - 1 :]
            scores.append(log_probs[range(len(answer)), answer].sum().item())
    return np.array(scores)


def relative_error(found, expected):
    """The largest relative error of any state vector. Both tensors are [..., width]."""
    assert found.shape == expected.shape
    sizes = expected.norm(dim=-1).clamp(min=1e-30)  # The pad token's embedding is 0.
    return float(((found.float() - expected).norm(dim=-1) / sizes).max())


def objective(states, labels, weight, logits, l2=1.0, row_weights=1.0):
    """The logistic loss plus the L2 penalty, per row. logits: [rows] or [rows, classes]."""
    labels = np.asarray(labels)
    logits = np.asarray(logits)
    if logits.ndim == 1:
        losses = np.logaddexp(0, -(2 * labels - 1) * logits)
    else:
        losses = logsumexp(logits - logits[np.arange(len(labels)), labels][:, None], axis=1)
    return (np.sum(row_weights * losses) + l2 / 2 * np.square(weight).sum()) / len(states)


def sklearn_probe(states, labels, l2=1.0, row_weights=None, standardize=False):
    """Fits one layer's probe tightly in float64. states: [rows, width].

    Returns the optimal objective, and a function from states to logits.
    """
    states = np.asarray(states, dtype=np.float64)
    # The intercept is free, so centring changes only the conditioning.
    scaler = StandardScaler(with_std=standardize).fit(states)
    probe = LogisticRegression(C=1 / l2, solver="newton-cholesky", tol=1e-13, max_iter=500)
    with _THREADS.limit(limits=1), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # It complains when it is too near the optimum to move.
        probe.fit(scaler.transform(states), np.asarray(labels), sample_weight=row_weights)

    def logits(rows):
        return probe.decision_function(scaler.transform(np.asarray(rows, dtype=np.float64)))

    shares = 1.0 if row_weights is None else row_weights
    return objective(states, labels, probe.coef_, logits(states), l2, shares), logits


def quantized_model(folder, quantization, device="cpu"):
    """A saved model as transformers quantizes it. For nf4, plain layers hold its weights."""
    config = transformers.BitsAndBytesConfig(
        load_in_8bit=quantization == "int8",
        load_in_4bit=quantization == "nf4",
        bnb_4bit_quant_type="nf4",
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, device_map={"": device}
    )
    return model.dequantize() if quantization == "nf4" else model
