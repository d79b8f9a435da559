"""Builds the optimizer, ours or any of torch's, so that its weight decay is the penalty."""

import inspect

import torch
from torch.optim import Optimizer

from cd_lightning.config.errors import InputError
from cd_lightning.probes.lbfgs import StackedLBFGS
from cd_lightning.probes.stack import OptimizerFactory, ProbeStack

# Optimizers whose `weight_decay` is known to add decay·θ to the gradient. In others it shrinks the
# weights apart from the gradient (AdamW), which has another optimum, or it does not exist (LBFGS).
_L2_DECAY = (StackedLBFGS, torch.optim.SGD, torch.optim.Adam, torch.optim.RMSprop)


def build_optimizer(stack: ProbeStack, factory: OptimizerFactory, weight_decay: float) -> Optimizer:
    """Builds the optimizer, with `weight_decay` if its decay is an L2 penalty, else with none."""
    try:
        trial = factory(list(stack.parameters()))
    except (ValueError, TypeError) as error:
        raise InputError(
            f"Cannot build --model.optimizer: {error}. Check its arguments."
        ) from error
    decay_parameter = inspect.signature(type(trial)).parameters.get("weight_decay")
    default_decay = decay_parameter.default if decay_parameter else None
    if trial.defaults.get("weight_decay", 0) not in (0, default_decay):
        raise InputError(
            "The optimizer's own weight_decay would change the objective. "
            "Leave it out, and set the penalty with --model.l2."
        )
    decays = type(trial) in _L2_DECAY and not trial.defaults.get("decoupled_weight_decay")
    if decays and stack.takes_weight_decay:
        return factory(
            [
                {"params": [stack.weight], "weight_decay": weight_decay},
                {"params": [stack.bias], "weight_decay": 0.0},
            ]
        )
    for group in trial.param_groups:
        group["weight_decay"] = 0.0
    return trial
