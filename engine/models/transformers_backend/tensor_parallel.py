"""Splits the matrices of a transformers model among the tensor-parallel ranks. `model.py` calls it.

A block that the model's `tp_plan` splits into column-parallel and row-parallel layers is split that way, and
ends in one all-reduce. Any other linear layer is split by its outputs and all-gathers them, which is right in
every model. Stacked experts are split along their intermediate size. Everything else is replicated.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ....common.errors import SetupError
from ...distributed.collectives import Collectives
from ...models.sharding import Sharding
from .probe import ModelProbe, is_experts

_REPLICATED = "replicated_with_grad_allreduce"  # a plan's name for a weight that every head shares


class Split(NamedTuple):
    """How the ranks split one tensor. Each of its `parts`, such as gate and up, is split separately."""

    dim: int
    parts: int = 1

    def shard(self, tensor: Tensor, rank: int, ranks: int) -> Tensor:
        pieces = torch.unflatten(tensor, self.dim, (self.parts, ranks, -1))
        return pieces.select(self.dim + 1, rank).flatten(self.dim, self.dim + 1)


@dataclass
class TensorParallelPlan:
    """The tensors that are split, and the modules whose outputs must then be combined, by name."""

    splits: dict[str, Split] = field(default_factory=dict)
    reduced: set[str] = field(default_factory=set)
    gathered: set[str] = field(default_factory=set)

    def add_collectives(self, model: nn.Module, collectives: Collectives) -> None:
        def all_reduce(_: nn.Module, __: Any, output: Tensor) -> Tensor:
            return collectives.all_reduce(output.contiguous())

        def all_gather(_: nn.Module, __: Any, output: Tensor) -> Tensor:
            return torch.cat(collectives.all_gather(output.contiguous()), -1)

        for name in self.reduced:
            module = model.get_submodule(name)
            module.register_forward_hook(all_reduce)
            if collectives.rank and isinstance(module, nn.Linear) and module.bias is not None:
                module.bias.zero_()  # only one rank adds the bias to the sum
        for name in self.gathered:
            model.get_submodule(name).register_forward_hook(all_gather)

    def _split_outputs(self, name: str) -> None:
        self.splits |= {f"{name}.weight": Split(0), f"{name}.bias": Split(0)}


def plan_tensor_parallelism(found: ModelProbe, sharding: Sharding) -> TensorParallelPlan:
    plan, ranks, model = TensorParallelPlan(), sharding.tp_size, found.model
    if ranks == 1:
        return plan
    if odd := next((call for call in found.calls if call.heads % ranks), None):
        raise SetupError(f"--tp-size {ranks} cannot divide the {odd.heads} heads of {odd.module} evenly")
    # With fewer KV heads than ranks, the plan would cut a head in two.
    whole_blocks = {call.module for call in found.calls if call.kv_heads % ranks}
    tied = {name for pair in model.all_tied_weights_keys.items() for name in pair}
    for name, module in model.named_modules():  # a block comes before its layers
        if is_experts(module):
            _split_experts(plan, name, module, ranks)
        elif type(module) is nn.Linear:
            is_free = f"{name}.weight" not in plan.splits and f"{name}.weight" not in tied
            if is_free and name in found.called_modules and module.out_features % ranks == 0:
                plan._split_outputs(name)
                plan.gathered.add(name)
        elif name not in whole_blocks:
            _split_block(plan, name, module, model.tp_plan or {}, ranks)
    return plan


def _split_block(
    plan: TensorParallelPlan, prefix: str, block: nn.Module, styles: dict[str, str], ranks: int
) -> None:
    """Follows the model's plan for an attention or MLP block, if that plan covers all of its weights."""
    layers = {f"{prefix}.{name}": each for name, each in block.named_children() if list(each.parameters())}
    style_of = {name: styles.get(re.sub(r"\.\d+(?=\.|$)", ".*", name)) for name in layers}
    if set(style_of.values()) - {_REPLICATED} != {"colwise", "rowwise"} or list(block.parameters(False)):
        return
    dims = {name: int(style == "rowwise") for name, style in style_of.items() if style != _REPLICATED}
    linears: Sequence[Any] = [layers[name] for name in dims]
    for linear, dim in zip(linears, dims.values(), strict=True):
        if type(linear) is not nn.Linear or linear.weight.shape[dim] % ranks:
            return
    for name, dim in dims.items():
        if dim:
            plan.splits[f"{name}.weight"] = Split(1)
            plan.reduced.add(name)
        else:
            plan._split_outputs(name)


def _split_experts(plan: TensorParallelPlan, name: str, experts: Any, ranks: int) -> None:
    """Splits experts whose only weights are a gate-up matrix, with the gate first, and a down matrix."""
    if {each for each, _ in experts.named_parameters()} != {"gate_up_proj", "down_proj"}:
        return
    has_norm = getattr(experts, "has_post_expert_norm", False)
    if experts.is_concatenated and not (
        experts.is_transposed or has_norm or experts.down_proj.shape[2] % ranks
    ):
        plan.splits |= {f"{name}.gate_up_proj": Split(1, parts=2), f"{name}.down_proj": Split(2)}
        plan.reduced.add(name)
