import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import integrate, stats

from aptos.model.heads import HEADS
from aptos.model.losses import LOSSES, barron, barron_log_partition

TARGETS = torch.tensor([0.0, 1, 2, 4, 3, 0])


def outputs(width):
    return 2 * torch.randn(6, width, generator=torch.Generator().manual_seed(0))


def loss(name, outputs, targets=TARGETS, **args):
    return LOSSES[name](**args).build()(outputs, targets).item()


@pytest.mark.parametrize(
    ("name", "reference"), [("mse", F.mse_loss), ("l1", F.l1_loss), ("smooth_l1", F.smooth_l1_loss)]
)
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_regression_losses_agree_with_torch(name, reference, reduction):
    expected = reference(outputs(1)[:, 0], TARGETS, reduction=reduction).item()
    assert loss(name, outputs(1), reduction=reduction) == pytest.approx(expected)


def test_cross_entropy_of_a_blend_is_the_blend_of_cross_entropies():
    low, high = (F.cross_entropy(outputs(5), torch.full((6,), grade)).item() for grade in (1, 2))
    assert loss("cross_entropy", outputs(5), torch.full((6,), 1.25)) == pytest.approx(0.75 * low + 0.25 * high)


def test_wasserstein():
    assert loss("wasserstein", torch.zeros(1, 5), torch.zeros(1)) == pytest.approx(1.2)
    assert loss("wasserstein", torch.zeros(1, 5), torch.zeros(1), quadratic=False) == pytest.approx(2.0)
    expected = [
        stats.wasserstein_distance(range(5), [t], p)
        for t, p in zip(TARGETS, outputs(5).softmax(1).numpy(), strict=True)
    ]
    assert loss("wasserstein", outputs(5), quadratic=False) == pytest.approx(np.mean(expected), rel=1e-5)


def test_ordinal_is_four_binary_losses():
    above = torch.tensor([[float(target > k) for k in range(4)] for target in TARGETS])
    assert loss("ordinal", outputs(4)) == pytest.approx(4 * F.binary_cross_entropy(outputs(4).sigmoid(), above).item())


def test_mixed_weighs_its_parts():
    expected = 2 * F.l1_loss(outputs(6)[:, 0], TARGETS) + 0.5 * F.cross_entropy(outputs(6)[:, 1:], TARGETS.long())
    mixed = loss("mixed", outputs(6), regression="l1", regression_weight=2, classification_weight=0.5)
    assert mixed == pytest.approx(expected.item())


@pytest.mark.parametrize(
    ("alpha", "known"),
    [
        (2, lambda z: z / 2),
        (1, lambda z: (z + 1).sqrt() - 1),
        (0, lambda z: (z / 2 + 1).log()),
        (1e-6, lambda z: (z / 2 + 1).log()),
        (-2, lambda z: 2 * z / (z + 4)),
    ],
)
def test_the_robust_loss_has_its_named_special_cases(alpha, known):
    expected = known(((TARGETS - outputs(1)[:, 0]) / 0.5) ** 2).mean().item()
    assert loss("robust", outputs(1), alpha=alpha) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("alpha", [0.001, 0.3, 1.0, 1.7, 1.999])
def test_the_partition_function_agrees_with_scipy(alpha):
    expected = integrate.quad(lambda x: math.exp(-barron(torch.tensor(x).double(), alpha, 1.0)), -np.inf, np.inf)[0]
    value = torch.tensor(alpha, requires_grad=True)
    result = barron_log_partition(value)
    assert result.item() == pytest.approx(math.log(expected), abs=1e-4)
    assert torch.autograd.grad(result, value)[0] < 0


@pytest.mark.parametrize(
    ("noise", "alphas", "scale"), [(stats.norm(0, 0.3), (1.7, 2), 0.3), (stats.cauchy(0, 0.3), (0, 0.2), 0.21)]
)
def test_the_adaptive_loss_learns_the_shape_of_the_errors(noise, alphas, scale):
    criterion, errors = LOSSES["robust_adaptive"]().build(), torch.tensor(noise.rvs(2000, random_state=0)).float()
    assert (criterion.each.alpha.item(), criterion.each.scale.item()) == pytest.approx((1, 1))
    optimizer = torch.optim.Adam(criterion.parameters(), lr=0.1)
    for _ in range(200):
        optimizer.zero_grad()
        criterion(torch.zeros(2000, 1), errors).backward()
        optimizer.step()
    assert alphas[0] < criterion.each.alpha < alphas[1]
    assert criterion.each.scale.item() == pytest.approx(scale, rel=0.15)


@pytest.mark.parametrize("name", LOSSES)
def test_minimising_any_loss_brings_the_score_to_the_target(name):
    head, criterion = HEADS[LOSSES[name].head], LOSSES[name]().build()
    raw = torch.zeros(6, head.width(5), requires_grad=True)
    optimizer = torch.optim.Adam([raw], lr=0.05)
    for _ in range(300):
        optimizer.zero_grad()
        criterion(raw, TARGETS).backward()
        optimizer.step()
    assert head.score(raw).detach() == pytest.approx(TARGETS, abs=0.15)
