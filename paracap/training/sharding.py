"""FSDP, through torch's `fully_shard`.

Accelerate's plugin does not run on a CPU, and makes a unit of every layer. That would deadlock: with the
feature cache and in generation, each process calls a layer a different number of times.
"""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers.modeling_layers import GradientCheckpointingLayer

from paracap.common import distributed
from paracap.common.errors import UserError
from paracap.models.backend import Backend, Targets
from paracap.models.losses import compute_text_losses
from paracap.models.precision import autocast

ELEMENTWISE_OPTIMIZERS = ("adamw_torch_fused", "adamw_torch", "sgd", "rmsprop")


def should_shard(fsdp: object, optim: str) -> bool:
    """Return whether several processes run, and the argument `fsdp` or the launcher's config sets FSDP."""
    is_set_by_launcher = os.environ.get("ACCELERATE_USE_FSDP") == "true"
    if distributed.get_world_size() == 1 or not (fsdp or is_set_by_launcher):
        return False
    # With it, `from_pretrained` leaves the weights uninitialized in every process but the first.
    if is_set_by_launcher and os.environ.get("FSDP_CPU_RAM_EFFICIENT_LOADING") == "true":
        raise UserError("Set fsdp_cpu_ram_efficient_loading to false in the launcher's config file.")
    if optim not in ELEMENTWISE_OPTIMIZERS:
        raise UserError(f"With FSDP, 'optim' must be one of {', '.join(ELEMENTWISE_OPTIMIZERS)}.")
    return True


class ShardedModel:
    """Shards `root`, which holds `backend.model`. A frozen vision encoder stays replicated."""

    def __init__(self, root: nn.Module, backend: Backend, precision: str):
        self.model, vision = backend.model, list(backend.get_components().vision.parameters())
        replicated = set() if any(weight.requires_grad for weight in vision) else set(vision)
        # An unsharded copy for generating and saving. Its weights are empty outside `gather`.
        memo: dict[int, Any] = {id(backend.vocabulary): backend.vocabulary}
        for weight in self.model.parameters():
            empty = nn.Parameter(weight.new_empty(0), weight.requires_grad)
            memo[id(weight)] = weight if weight in replicated else empty
        self.replica = deepcopy(backend, memo)
        mesh = init_device_mesh(backend.device.type, (distributed.get_world_size(),))
        self.units = [
            fully_shard(module, mesh=mesh, ignored_params=replicated)
            for module in (*_find_layers_called_once(backend, precision), root)
        ]

    @contextmanager
    def gather(self, *, write_back: bool) -> Iterator[Backend]:
        """Yield a backend with the full weights. With `write_back`, shard them again on exit."""
        for unit in self.units:
            unit.reshard()
        pairs = [
            (shard, self.replica.model.get_parameter(name))
            for name, shard in self.model.named_parameters()
            if isinstance(shard, DTensor)
        ]
        for shard, full in pairs:
            full.data = shard.full_tensor().detach()
        yield self.replica
        for shard, full in pairs:
            if write_back:
                shard.detach().copy_(_shard_like(full.detach(), shard))
            full.data = full.new_empty(0)


@torch.no_grad()
def _find_layers_called_once(backend: Backend, precision: str) -> list[nn.Module]:
    """Return the language model's layers whose `forward` runs exactly once for a batch of two images."""
    call_counts = Counter[nn.Module]()
    backend.model.eval()
    with ExitStack() as hooks, autocast(precision, backend.device):
        for layer in backend.get_components().language.modules():
            if isinstance(layer, GradientCheckpointingLayer):
                hooks.enter_context(layer.register_forward_pre_hook(lambda m, _: call_counts.update([m])))
        targets = Targets([[backend.vocabulary.eos_token_id]] * 2, [0, 1], prompts=["?"] * 2)
        compute_text_losses(backend, backend.encode([backend.create_dummy_inputs()] * 2), targets)
    return [layer for layer, count in call_counts.items() if count == 1]


def gather_optimizer_state(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """Return the state dict of an unsharded optimizer, in the first process. Every process must call it."""
    state_dict = optimizer.state_dict()
    full_state: dict[int, dict[str, Any]] = {index: {} for index in state_dict["state"]}
    for index, state in state_dict["state"].items():
        for key, value in state.items():
            full = value.full_tensor().cpu() if isinstance(value, DTensor) else value
            full_state[index][key] = full if distributed.get_rank() == 0 else None
    return state_dict | {"state": full_state}


def load_optimizer_state(optimizer: torch.optim.Optimizer, state_dict: dict[str, Any]) -> None:
    """Load this process's shards of an unsharded optimizer's `state_dict`."""
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    for index, state in state_dict["state"].items():
        for key, value in state.items():
            if isinstance(value, Tensor):
                state[key] = _shard_like(value, weights[index]) if value.ndim else value.clone()
    optimizer.load_state_dict(state_dict)


def _shard_like(full: Tensor, shard: DTensor) -> Tensor:
    return distribute_tensor(full, shard.device_mesh, shard.placements, src_data_rank=None).clone()
