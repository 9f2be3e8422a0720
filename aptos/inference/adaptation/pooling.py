"""From the outputs of several views to one answer."""

import torch
from torch import Tensor

from aptos.base.adaptation import PoolName
from aptos.inference.adaptation.logits import HeadAdapter
from aptos.inference.adaptation.losses import view_weights


def pool_views(outputs: Tensor, head: HeadAdapter, pool: PoolName, weighted: bool = False) -> Tensor:
    """The B answers for (A, B, N) outputs, from the mean of the raw outputs or of the probabilities."""
    exact = outputs.cpu().double()  # far beyond the last cut point, probabilities differ only in their last digits
    logits = head.logits(exact)
    weights = view_weights(logits, "weighted" if weighted else "equal")[..., None]
    if pool == "output":
        answers = head.answer((weights * exact).sum(dim=0))
    else:  # cumsum adds the views in order; sum's order, and so those digits, depend on the shape
        answers = head.pooled_answer((weights * logits.softmax(dim=-1)).cumsum(dim=0)[-1], exact)
    return answers.to(outputs.device, torch.promote_types(outputs.dtype, torch.float32))
