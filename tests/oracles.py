"""Independent answers: the plain forward pass, and scikit-learn. Neither uses the package."""

import warnings
from contextlib import nullcontext

import numpy as np
import torch
from scipy.special import logsumexp
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler
from threadpoolctl import ThreadpoolController

_THREADS = ThreadpoolController()  # Finding the libraries takes longer than most fits.
# Each family's list of layers, and the norm whose output is the feed-forward block's input.
_PLACES = {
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
POOLINGS = {
    "last": lambda values: values[-1],
    "first": lambda values: values[0],
    "mean": lambda values: values.mean(0),
    "max": lambda values: values.amax(0),
}


@torch.no_grad()
def plain_states(model, prompts, site="mlp_input", pooling="last", spans=None):
    """[prompts, layers, width], from one prompt at a time through the whole model.

    `spans` has the tokens that are pooled in each.
    """
    family = model.config.model_type
    layers, norm = _PLACES.get(family, ("model.layers", "post_attention_layernorm"))
    seen, hooks = [], []

    def keep(values):
        values = values[0] if isinstance(values, tuple) else values
        values = values.reshape(-1, values.shape[-1]).float()
        seen.append(POOLINGS[pooling](values if spans is None else values[spans[number]]))

    for layer in model.get_submodule(layers):
        if (family, site) == ("olmo2", "mlp_input"):  # It has no norm there.
            hooks.append(layer.mlp.up_proj.register_forward_hook(lambda _, i, o: keep(i)))
        else:
            module = layer.get_submodule({"mlp_input": norm, "residual": ""}.get(site, site))
            hooks.append(module.register_forward_hook(lambda _, i, o: keep(o)))
    for number, prompt in enumerate(prompts):  # noqa: B007
        ids = torch.tensor([prompt], device=model.device)
        model(input_ids=ids, **({"decoder_input_ids": ids[:, :1]} if family == "t5" else {}))
    for hook in hooks:
        hook.remove()
    return torch.stack(seen).reshape(len(prompts), len(hooks), -1).cpu()


@torch.no_grad()
def answer_scores(model, ids, answers, edit=None):
    """Each answer's log-probability after a prompt. `edit` is a layer, positions and a vector."""

    def add(_, __, output):
        values = (output[0] if isinstance(output, tuple) else output).clone()
        values[0, edit[1]] += edit[2].to(values.device)
        return (values, *output[1:]) if isinstance(output, tuple) else values

    layers = model.get_submodule(_PLACES.get(model.config.model_type, ["model.layers"])[0])
    with layers[edit[0]].register_forward_hook(add) if edit else nullcontext():
        prompts = (torch.tensor([[*ids, *each]], device=model.device) for each in answers)
        runs = [model(input_ids=each).logits[0].cpu() for each in prompts]
    pairs = zip(answers, (each.log_softmax(-1)[len(ids) - 1 :] for each in runs), strict=True)
    return np.array([logs[range(len(each)), each].sum().item() for each, logs in pairs])


def relative_error(found, expected):
    """The worst over all state vectors."""
    assert found.shape == expected.shape
    sizes = expected.norm(dim=-1).clamp(min=1e-30)  # The pad token's embedding is 0.
    return float(((found.float() - expected).norm(dim=-1) / sizes).max())


def objective(states, labels, weight, logits, l2=1.0, row_weights=1.0):
    labels, logits = np.asarray(labels), np.asarray(logits)
    if logits.ndim == 1:
        losses = np.logaddexp(0, -(2 * labels - 1) * logits)
    else:
        losses = logsumexp(logits - logits[np.arange(len(labels)), labels][:, None], axis=1)
    return (np.sum(row_weights * losses) + l2 / 2 * np.square(weight).sum()) / len(states)


def sklearn_probe(states, labels, l2=1.0, row_weights=None, standardize=False):
    """One layer, solved tightly in float64: its optimal objective, and its function to logits."""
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
