"""Patching by plain hooks, one prompt and one patch at a time."""

from contextlib import ExitStack
from functools import cache

import numpy as np
import torch

from tests.oracles import _AS_IN_LLAMA, _LAYERS_AND_NORM

_PROJECTIONS = {
    "gpt2": "attn.c_proj",
    "gpt_neox": "attention.dense",
    "opt": "self_attn.out_proj",
    "bloom": "self_attention.dense",
}
# The module whose output is what the feed-forward block adds. BLOOM's `mlp` adds the residual too.
_FEED_FORWARD = {
    "opt": "fc2",
    "bloom": "mlp.dense_4h_to_h",
    "llama4_text": "feed_forward",
    "granitemoe": "block_sparse_moe",
}
_FINAL_NORMS = ("norm", "ln_f", "final_layer_norm", "embedding_norm", "norm_f")


def _by_token(output):
    """A view of a module's main output for one prompt: [tokens, width]."""
    values = output[0] if isinstance(output, tuple) else output
    return values[0] if values.ndim == 3 else values


class PlainPatching:
    """A row's prompt, its twin's, and the two answers: the row's own, and then the twin's."""

    def __init__(self, model, ids, twin_ids, answers):
        family = model.config.model_type
        path, _ = _LAYERS_AND_NORM.get(family, _AS_IN_LLAMA)
        self.model = model
        self.ids = ids
        self.twin_ids = twin_ids
        self.answers = answers
        self.layers = model.get_submodule(path)
        self.projection = _PROJECTIONS.get(family, "self_attn.o_proj")
        self.paths = {
            None: "",
            "attention": self.projection,
            "mlp": _FEED_FORWARD.get(family, "mlp"),
        }
        self.tower = model.get_submodule(path.rpartition(".")[0])
        self.plain = self.log_odds(ids)
        self.gap = self.log_odds(twin_ids) - self.plain

    @torch.no_grad()
    def log_odds(self, ids, logits_of=None):
        """Of the twin's answer against the row's own, after a prompt."""
        logits_of = cache(logits_of or self._run)  # Answers of one token share a pass.
        scores = []
        for answer in self.answers:
            logits = logits_of((*ids, *answer[:-1]))
            log_probs = logits.cpu().double().log_softmax(-1)[len(ids) - 1 :]
            scores.append(log_probs[range(len(answer)), answer].sum().item())
        return scores[1] - scores[0]

    def span_shifts(self, own, theirs, part=None):
        """By layer, with as many of two spans' last tokens patched as both have.

        The patch replaces the output of the whole layer, or of its `part`.
        """
        count = min(len(own), len(theirs))
        own = list(own)[len(own) - count :]
        theirs = list(theirs)[len(theirs) - count :]
        shifts = []
        for layer, donated in zip(self.layers, self._outputs(self.twin_ids, part), strict=True):

            def patch(_, __, output, donated=donated):
                _by_token(output)[own] = donated[theirs]

            with layer.get_submodule(self.paths[part]).register_forward_hook(patch):
                shifts.append(self.log_odds(self.ids) - self.plain)
        return shifts

    def head_outputs(self, ids):
        """By layer, each head's output at a prompt's last token: [heads, head width]."""
        count = self.model.config.get_text_config().num_attention_heads
        seen = []
        with ExitStack() as hooks:
            for layer in self.layers:
                keep = lambda _, inputs: seen.append(inputs[0][0, -1].view(count, -1))  # noqa: E731
                projection = layer.get_submodule(self.projection)
                hooks.enter_context(projection.register_forward_pre_hook(keep))
            self._run(ids)
        return seen

    def head_shift(self, *heads, outputs=None):
        """With these heads, each a layer and a number, patched together at the last token.

        They get the twin's outputs, unless other `outputs` are given.
        """
        seen = outputs or self.head_outputs(self.twin_ids)
        count = len(seen[0])
        with ExitStack() as hooks:
            for layer, head in heads:

                def patch(_, inputs, layer=layer, head=head):
                    values = inputs[0].clone()
                    values[0, len(self.ids) - 1].view(count, -1)[head] = seen[layer][head]
                    return (values,)

                projection = self.layers[layer].get_submodule(self.projection)
                hooks.enter_context(projection.register_forward_pre_hook(patch))
            return self.log_odds(self.ids) - self.plain

    def margins(self):
        """By layer, the lens's log-odds of the row's own answer against the twin's."""
        norm = next(getattr(self.tower, name) for name in _FINAL_NORMS if hasattr(self.tower, name))
        cap = getattr(self.model.config, "final_logit_softcapping", None)
        outputs_of = cache(self._outputs)
        margins = []
        for layer in range(len(self.layers)):

            def through_lens(tokens, layer=layer):
                logits = self.model.get_output_embeddings()(norm(outputs_of(tokens)[layer]))
                return cap * torch.tanh(logits / cap) if cap else logits

            margins.append(-self.log_odds(self.ids, through_lens))
        return np.array(margins)

    def _outputs(self, ids, part=None):
        outputs = []
        with ExitStack() as hooks:
            for layer in self.layers:
                keep = lambda _, __, output: outputs.append(_by_token(output).clone())  # noqa: E731
                hooks.enter_context(
                    layer.get_submodule(self.paths[part]).register_forward_hook(keep)
                )
            self._run(ids)
        return outputs

    @torch.no_grad()
    def _run(self, ids):
        given = torch.tensor([list(ids)], device=self.model.device)
        return self.model(input_ids=given, use_cache=False).logits[0]
