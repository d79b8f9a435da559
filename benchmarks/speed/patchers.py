"""The contenders in patching GPT-2 between twins.

Each gives (twins, cells, batch size) -> the shifts of the rows' log-odds: [rows, cells]. A twin is
(ids, the twin's ids, the own answer's token, the twin's answer's token). A cell is a layer with the
positions of a span, or with the number of a head. All prompts have one length.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
import transformers
from torch import Tensor

LLM = "gpt2"
Cell = tuple[int, list[int] | int]
Patcher = Callable[[list[Any], list[Cell], int], Any]
Start = Callable[[Tensor, Tensor], Callable[[Cell | None], Tensor]]
"""Takes a batch's ids and its twins' ids, and gives the last token's logits under a patch."""


def ours(device: str) -> Patcher:
    """With the self-check, the twins' passes and the lens. It always patches every cell.

    Given a `site`, it patches only the spans, at that site.
    """
    from cd_lightning.experiments.trace.patches import Patcher as Ours
    from cd_lightning.experiments.trace.plan import TwinPair
    from cd_lightning.llm.layout import LoadedLlm

    model = _model(device)

    def patch(twins: list[Any], cells: list[Cell], size: int, site: str | None = None) -> Any:
        places = [where for layer, where in cells if layer == 0 and isinstance(where, list)]
        spans = tuple((range(each[0], each[-1] + 1),) * 2 for each in places)
        pairs = [TwinPair(ids, other, ((a,), (b,)), spans) for ids, other, a, b in twins]
        patcher = Ours(LoadedLlm(model), "float32")
        patcher.patchable = [site or "residual"], site is None
        if site is None:
            patcher.unpatched(pairs)
        shifts = [patcher.shifts(pairs[at : at + size]) for at in range(0, len(pairs), size)]
        if patcher.batcher.notices:
            raise RuntimeError(patcher.batcher.notices[0].message)
        found = torch.cat(shifts)
        return found[:, ~found[0].isnan()].numpy()

    return patch


def hooks(device: str) -> Patcher:
    model = _model(device)
    blocks = model.transformer.h

    def start(ids: Tensor, twins: Tensor) -> Callable[[Cell | None], Tensor]:
        outputs, heads = _recorded(model, twins)

        def run(cell: Cell | None) -> Tensor:
            layer, where = cell or (0, [])

            def patch_span(_: Any, __: Any, output: Tensor) -> None:
                output[:, where] = outputs[layer][:, where]

            def patch_head(_: Any, inputs: tuple[Tensor]) -> None:
                inputs[0][:, -1, _channels(where)] = heads[layer][:, -1, _channels(where)]

            if isinstance(where, list):
                hook = blocks[layer].register_forward_hook(patch_span)
            else:
                hook = blocks[layer].attn.c_proj.register_forward_pre_hook(patch_head)
            with hook:
                return model(ids, use_cache=False, logits_to_keep=1).logits[:, -1]

        return run

    return _cell_by_cell(start, device)


def transformer_lens(device: str) -> Patcher:
    """It unembeds only the last token, which its own patching functions do not spare."""
    from transformer_lens.model_bridge import TransformerBridge

    model = TransformerBridge.boot_transformers(LLM, device=device, dtype=torch.float32)

    def start(ids: Tensor, twins: Tensor) -> Callable[[Cell | None], Tensor]:
        wanted = [f"blocks.{n}.{end}" for n in range(12) for end in ("hook_out", "attn.o.hook_in")]
        _, cache = model.run_with_cache(twins, names_filter=wanted, logits_to_keep=1)

        def run(cell: Cell | None) -> Tensor:
            layer, where = cell or (0, [])
            is_span = isinstance(where, list)
            name = f"blocks.{layer}.{'hook_out' if is_span else 'attn.o.hook_in'}"
            index = (slice(None), where) if is_span else (slice(None), -1, where)

            def patch(values: Tensor, hook: Any) -> Tensor:
                values[index] = cache[name][index]
                return values

            return model.run_with_hooks(ids, fwd_hooks=[(name, patch)], logits_to_keep=1)[:, -1]

        return run

    return _cell_by_cell(start, device)


def nnsight(device: str) -> Patcher:
    import nnsight

    model = nnsight.NNsight(_model(device))
    blocks = model.transformer.h

    def start(ids: Tensor, twins: Tensor) -> Callable[[Cell | None], Tensor]:
        outputs: list[Tensor] = []
        heads: list[Tensor] = []
        with model.trace(twins, use_cache=False, logits_to_keep=1):
            for block in blocks:
                heads.append(block.attn.c_proj.input)
                outputs.append(block.output)

        def run(cell: Cell | None) -> Tensor:
            layer, where = cell or (0, [])
            seen: list[Tensor] = []
            with model.trace(ids, use_cache=False, logits_to_keep=1):
                if isinstance(where, list):
                    blocks[layer].output[:, where] = outputs[layer][:, where]
                else:
                    channels = _channels(where)
                    blocks[layer].attn.c_proj.input[:, -1, channels] = heads[layer][:, -1, channels]
                seen.append(model.lm_head.output)
            return seen[0][:, -1]

        return run

    return _cell_by_cell(start, device)


def pyvene(device: str) -> Patcher:
    """It is handed the twins' states, so that it need not run the twins for each cell."""
    import pyvene

    model = _model(device)

    def start(ids: Tensor, twins: Tensor) -> Callable[[Cell | None], Tensor]:
        outputs, heads = _recorded(model, twins)
        inputs = {"input_ids": ids, "logits_to_keep": 1}

        def run(cell: Cell | None) -> Tensor:
            if cell is None:
                return model(**inputs).logits[:, -1]
            layer, where = cell
            if isinstance(where, list):
                place = {"component": "block_output"}
                donated = outputs[layer][:, where]
                units: Any = [[where] * len(ids)]
            else:
                place = {"component": "head_attention_value_output", "unit": "h.pos"}
                donated = heads[layer][:, None, -1:, _channels(where)]
                units = [[[[where]] * len(ids), [[ids.shape[1] - 1]] * len(ids)]]
            config = pyvene.IntervenableConfig(
                [{"layer": layer, **place}], intervention_types=pyvene.VanillaIntervention
            )
            _, patched = pyvene.IntervenableModel(config, model)(
                inputs,
                source_representations=[donated],
                unit_locations={"sources->base": (None, units)},
            )
            return patched.logits[:, -1]

        return run

    return _cell_by_cell(start, device)


def _model(device: str) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(LLM, dtype=torch.float32).to(device)


def _recorded(model: Any, ids: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    """By layer, its output and the input of its attention's output projection."""
    outputs: list[Tensor] = []
    heads: list[Tensor] = []
    with ExitStack() as stack:
        for block in model.transformer.h:
            keep_output = block.register_forward_hook(lambda _, __, out: outputs.append(out))
            keep_heads = block.attn.c_proj.register_forward_pre_hook(
                lambda _, inputs: heads.append(inputs[0])
            )
            stack.enter_context(keep_output)
            stack.enter_context(keep_heads)
        model.transformer(ids, use_cache=False)
    return outputs, heads


def _channels(head: Any) -> slice:
    return slice(64 * head, 64 * (head + 1))


def _cell_by_cell(start: Start, device: str) -> Patcher:
    """A batched pass for each cell."""

    @torch.no_grad()
    def patch(twins: list[Any], cells: list[Cell], size: int) -> Any:
        parts = []
        for at in range(0, len(twins), size):
            columns = zip(*twins[at : at + size], strict=True)
            ids, others, own, theirs = (torch.tensor(each, device=device) for each in columns)
            run = start(ids, others)
            rows = range(len(ids))
            logits = map(run, [None, *cells])
            odds = torch.stack([each[rows, theirs] - each[rows, own] for each in logits], dim=1)
            parts.append(odds[:, 1:] - odds[:, :1])
        return torch.cat(parts).cpu().numpy()

    return patch


CONTENDERS = {
    "ours": ours,
    "hooks": hooks,
    "transformer-lens": transformer_lens,
    "nnsight": nnsight,
    "pyvene": pyvene,
}
