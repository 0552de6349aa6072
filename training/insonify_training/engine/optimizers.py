"""Muon for hidden layers, AdamW for the rest, and the learning rate schedule."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from insonify_training.nn.features.custom import list_custom_modules
from insonify_training.nn.score_network import ScoreNetwork
from insonify_training.serialization.weights import iterate_members
from insonify_training.settings import TrainingSettings

MUON_RATE_FACTOR = 4.0
"""Muon's learning rate, in multiples of AdamW's."""
MOMENTUM = 0.9
ADAMW_BETAS = (MOMENTUM, 0.99)
ADAMW_EPSILON = 1e-10
DECAY_EPOCHS = 2
"""To limit overfitting, the weight decay has a time constant of so many epochs."""
CUSTOM_WEIGHT_DECAY = 0.01
WARMUP_FRACTION = 0.03
COOLDOWN_FRACTION = 0.8
CONVERGED_LENGTH_RATIO = 3
"""A run ends after this many times the steps at which its loss stopped improving."""


class Muon(torch.optim.Optimizer):
    """Steps along the orthogonalized momentum (Jordan et al., 2024).

    PyTorch's implementation takes no convolutions and iterates in bf16, which most CPUs emulate.
    """

    def __init__(self, weights: Iterable[Tensor], lr: Tensor, weight_decay: float) -> None:
        super().__init__(weights, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        weights_by_shape = defaultdict(list)
        for weight in group["params"]:
            weights_by_shape[len(weight), weight[0].numel()].append(weight)
        rate = MUON_RATE_FACTOR * group["lr"]
        for (output_size, input_size), weights in weights_by_shape.items():
            gradients = torch.stack([weight.grad.flatten(1) for weight in weights])
            state = self.state[weights[0]]
            if not state:
                state["momentum"] = torch.zeros_like(gradients)
            momentum = state["momentum"].lerp_(gradients, 1 - MOMENTUM)
            updates = orthogonalize(gradients.lerp(momentum, MOMENTUM))
            updates *= rate * max(1, output_size / input_size) ** 0.5
            decay_factor = 1 - rate * group["weight_decay"]
            for weight, update in zip(weights, updates, strict=True):
                weight.mul_(decay_factor).sub_(update.view(weight.shape))


def orthogonalize(matrices: Tensor) -> Tensor:
    """Bring every singular value near 1, by five quintic Newton-Schulz steps."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT).mT.contiguous()
    # The norm of a tiny gradient underflows, and the iteration diverges from a norm above 1.
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(5):
        gram = x @ x.mT
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


def build_optimizers(
    network: ScoreNetwork[Any], settings: TrainingSettings, simulation_count: int
) -> list[torch.optim.Optimizer]:
    """Build optimizers with one parameter group each, and a learning rate of zero."""
    device = next(network.parameters()).device
    # A rate in a tensor can change between the replays of a CUDA graph.
    lr = torch.zeros((), device=device)
    custom = nn.ModuleList(list_custom_modules(network))
    custom_members = {*custom.modules(), *custom.parameters()}
    # Stored keys and their order decide the groups, so that a rename cannot change a checkpoint.
    parameters: dict[Tensor, None] = {}
    hidden_weights: dict[Tensor, None] = {}
    for member in iterate_members(network):
        value = member.value
        if value in custom_members:
            continue
        if isinstance(value, nn.Parameter):
            parameters[value] = None
        elif isinstance(value, nn.Linear | nn.Conv2d | nn.Conv3d):
            is_hidden = not member.key.endswith("output")
            if is_hidden and value.weight.requires_grad:
                hidden_weights[value.weight] = None

    options: dict[str, Any] = {"fused": True, "capturable": device.type == "cuda"}
    optimizers: list[torch.optim.Optimizer]
    if settings.optimiser == "adam":
        optimizers = [torch.optim.Adam(list(parameters), lr, **options)]
    else:
        decay_epochs: dict[Tensor, float] = {
            parameter: epochs
            for part, epochs in network.list_decay_epochs()
            for parameter in part.parameters()
        }
        groups = defaultdict(list)
        for parameter in parameters:
            groups[decay_epochs.get(parameter)].append(parameter)
        optimizers = []
        for epochs, group in groups.items():
            decay_steps = max((epochs or DECAY_EPOCHS) * simulation_count / settings.batch_size, 64)
            decay = 1 / (MUON_RATE_FACTOR * settings.learning_rate * decay_steps)
            if epochs is None:
                decay = network.traits.weight_decay or decay
            others = [parameter for parameter in group if parameter not in hidden_weights]
            adamw = torch.optim.AdamW(others, lr, ADAMW_BETAS, ADAMW_EPSILON, decay, **options)
            members = set(group)
            weights = [weight for weight in hidden_weights if weight in members]
            optimizers += [adamw, Muon(weights, lr, decay)]

    # A user's layers may be pretrained, unused or complex, none of which Muon or its decay suit.
    if trainable := [parameter for parameter in custom.parameters() if parameter.requires_grad]:
        # This optimizer reads its rate on the host, which must not wait for a GPU.
        optimizers.append(
            torch.optim.AdamW(
                trainable, lr.cpu(), ADAMW_BETAS, ADAMW_EPSILON, CUSTOM_WEIGHT_DECAY, foreach=False
            )
        )
    return optimizers


def compute_learning_rate(settings: TrainingSettings, progress: float) -> float:
    """Return the rate at this fraction of the budget: warmup, plateau, linear decay to zero."""
    if settings.schedule == "constant":
        return settings.learning_rate
    factor = min(progress / WARMUP_FRACTION, 1.0, (1 - progress) / COOLDOWN_FRACTION)
    return settings.learning_rate * max(0.0, factor)


def compute_rate_factor(step: int, restart_step: int, cooldown_step: int) -> float:
    """Return the schedule's factor for a continued run's warmup and a converged run's cooldown.

    They begin at `restart_step` and `cooldown_step`, each of which is 0 if there is none.
    """
    if cooldown_step:
        return (CONVERGED_LENGTH_RATIO - step / cooldown_step) / (CONVERGED_LENGTH_RATIO - 1)
    if restart_step:
        return min(1.0, (step + 1 - restart_step) / (WARMUP_FRACTION * restart_step))
    return 1.0
