"""Entropies of (..., K) logits, and the weights that they give to views. Views are the first dimension."""

import math

import torch
from torch import Tensor


def _entropy(logs: Tensor) -> Tensor:
    return -(logs.exp() * logs).sum(dim=-1)


def opinion(logits: Tensor) -> Tensor:
    """COME's (..., K + 1) masses (Zhang et al., 2025): a belief in each class, and then the uncertainty."""
    # The same logits, but no gradient may lengthen them, which would buy certainty for nothing.
    length = logits.norm(dim=-1, keepdim=True)
    logits = torch.where(length < 1e-12, logits.detach(), logits * length.detach() / length.clamp(min=1e-12))
    doubt = torch.full_like(logits[..., :1], math.log(logits.shape[-1]))
    return torch.cat([logits, doubt], dim=-1).softmax(dim=-1) + 1e-7


def _log_masses(logits: Tensor, come: bool) -> Tensor:
    return opinion(logits).log() if come else logits.log_softmax(dim=-1)


def entropy(logits: Tensor, come: bool = False) -> Tensor:
    """Of the softmax or, with `come`, of the opinion."""
    return _entropy(_log_masses(logits, come))


def marginal_entropy(logits: Tensor, weights: Tensor, come: bool = False) -> Tensor:
    """MEMO's loss: the entropy of the views' weighted mean softmax, or mean opinion."""
    return _entropy((_log_masses(logits, come) + weights.log()[..., None]).logsumexp(dim=0))


@torch.no_grad()
def view_weights(logits: Tensor, kind: str, cut: float = 0, come: bool = False) -> Tensor:
    """Weights that add up to 1 over the views: `weighted` by one over the entropy, `cut` to the surest, or equal."""
    entropies = entropy(logits, come)
    if kind == "weighted":
        weights = 1 / entropies.clamp(min=1e-12)
    elif kind == "cut":
        kept = max(1, len(logits) - math.floor(cut * len(logits) + 1e-9))  # 0.29 * 100 is just under 29
        weights = (entropies <= entropies.sort(dim=0).values[kept - 1]).to(entropies)
    else:
        weights = torch.ones_like(entropies)
    return weights / weights.sum(dim=0)
