"""A mixture of experts in plain torch, with one product for each expert that has tokens."""

import torch
from torch import Tensor
from torch.nn import functional

from ..interface import Experts


def route(logits: Tensor, experts: Experts) -> tuple[Tensor, Tensor]:
    """Each token's experts and their shares: two [tokens, chosen]."""
    routing = experts.routing
    scores = logits.sigmoid() if routing.sigmoid else logits.softmax(-1)
    ranks = scores if experts.bias is None else scores + experts.bias
    if routing.kept_groups < routing.groups:
        grouped = ranks.view(len(ranks), routing.groups, -1)
        merits = grouped.topk(2 if routing.sigmoid else 1).values.sum(-1)
        dropped = torch.ones_like(merits, dtype=torch.bool).scatter_(
            1, merits.topk(routing.kept_groups)[1], False
        )
        ranks = grouped.masked_fill(dropped[:, :, None], -torch.inf).flatten(1)
    chosen = ranks.topk(routing.chosen).indices
    shares = scores.gather(1, chosen)
    if routing.normalised:
        shares /= shares.sum(-1, keepdim=True) + 1e-20
    return chosen, shares * routing.scale


def mix(x: Tensor, logits: Tensor, experts: Experts, shared: Tensor | None) -> Tensor:
    chosen, shares = route(logits, experts)
    total = torch.zeros_like(x, dtype=torch.float32) if shared is None else shared.float().clone()
    counts = chosen.flatten().bincount(minlength=experts.routing.experts).tolist()
    lists = torch.split(chosen.flatten().argsort(), counts)[experts.first :]
    for own, pairs in enumerate(lists[: len(experts.down)]):
        if len(pairs):
            tokens = pairs // experts.routing.chosen
            gate, up = functional.linear(x[tokens], experts.gate_up[own]).chunk(2, dim=-1)
            results = functional.linear(functional.silu(gate) * up, experts.down[own])
            total.index_add_(0, tokens, results * shares.flatten()[pairs, None])
    return total.to(x.dtype)
