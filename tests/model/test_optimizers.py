import pytest
import timm.optim
import torch
from helpers import tiny_network

from aptos.base.schema import Component
from aptos.model.optimizers import OPTIMIZERS, resolve_optimizer
from aptos.model.schedules import SCHEDULES, Position


def descend(name, steps, **args):
    weight = torch.nn.Parameter(torch.ones(1, dtype=torch.float64))
    optimizer, path = OPTIMIZERS[name](**args).build([weight]), []
    for _ in range(steps):
        optimizer.zero_grad()
        (weight**2).sum().backward()
        optimizer.step()
        path.append(weight.item())
    return path


def rates(name, epochs, epoch_steps=1, lr=1.0, **args):
    return [
        SCHEDULES[name](**args).rate(lr, Position(step, epoch_steps, epochs)) for step in range(epochs * epoch_steps)
    ]


def test_ranger_gives_the_2019_values():
    path = descend("ranger", 12, lr=0.1, weight_decay=0.01)
    assert [path[step - 1] for step in (1, 5, 6, 12)] == pytest.approx([0.799, 0.191835, 0.594711, 0.580358], abs=1e-6)


def test_ranger_without_lookahead_is_torchs_radam():
    args = {"lr": 0.05, "betas": (0.9, 0.99), "eps": 1e-12, "weight_decay": 0.1}
    assert descend("ranger", 40, alpha=1, **args) == pytest.approx(descend("radam", 40, **args))


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimiser_descends(name):
    assert abs(descend(name, 400, lr=0.05)[-1]) < 0.1


def settings_by_parameter(optimizer, module):
    groups = {weight: group for group in optimizer.param_groups for weight in group["params"]}
    return [(groups[one]["weight_decay"], groups[one].get("lr_scale", 1)) for one in module.parameters()]


@pytest.mark.parametrize("layer_decay", [None, 0.8])
@pytest.mark.parametrize(("backbone", "name"), [("test_efficientnet", "adamw"), ("test_vit", "lamb")])
def test_a_grader_is_grouped_as_timm_groups_its_own_classifier(backbone, name, layer_decay):
    args, network = {"weight_decay": 0.05, "layer_decay": layer_decay}, tiny_network(backbone=backbone)
    keys = list(network.state_dict())
    ours = resolve_optimizer(Component(type=name, args=args), "optimizer", "test").for_module(network)
    theirs = timm.optim.create_optimizer_v2(plain := timm.create_model(backbone, num_classes=1), name, **args)
    assert type(ours) is type(theirs)
    assert settings_by_parameter(ours, network) == settings_by_parameter(theirs, plain)
    assert list(network.state_dict()) == keys


@pytest.mark.parametrize(
    ("name", "args", "expected"),
    [
        (
            "CosineAnnealingScheduler",
            {"start_lr": 5e-4, "start_anneal": 4, "n_epochs": 20},
            {0: 5e-4, 3: 5e-4, 4: 4.4040e-4, 9: 2.3959e-4, 18: 1.0590e-5, 19: 7.0318e-6, 99: 7.0318e-6},
        ),
        (
            "WarmupRolloffScheduler",
            {"start_lr": 1e-4, "peak_lr": 1e-3, "peak_epoch": 3, "final_lr": 1e-5, "final_epoch": 10},
            {0: 1e-4, 1: 5.5e-4, 2: 1e-3, 3: 9.9337e-4, 6: 6.7463e-4, 9: 3.7073e-5, 99: 3.7073e-5},
        ),
        (
            "CyclicalDecayScheduler",
            {"offset": 1e-4, "amplitude": 1e-3, "n_periods": 2, "n_epochs": 10, "gamma": 0.9},
            {0: 6e-4, 1: 9.9316e-4, 3: 1.4883e-4, 9: 2.9371e-4, 99: 2.9371e-4},
        ),
    ],
)
def test_the_2019_tables_start_at_their_first_entry_and_hold_their_last(name, args, expected):
    """D6."""
    table = rates(name, 100, **args)
    assert {epoch: table[epoch] for epoch in expected} == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("StepLR", {"step_size": 3}),
        ("MultiStepLR", {"milestones": [2, 7], "gamma": 0.6}),
        ("ExponentialLR", {"gamma": 0.8}),
    ],
)
def test_step_schedules_agree_with_torch(name, args):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    scheduler, expected = getattr(torch.optim.lr_scheduler, name)(optimizer, **args), []
    for _ in range(10):
        expected += scheduler.get_last_lr() * 2
        optimizer.step()
        scheduler.step()
    assert rates(name, 10, epoch_steps=2, **args) == pytest.approx(expected)


def test_flat_cosine():
    curve = rates("flat_cosine", 10, 100)
    assert [curve[step] for step in (0, 14, 29, 300, 650, 999)] == pytest.approx([1 / 30, 0.5, 1, 1, 0.5, 0], abs=1e-4)


def test_slow_start():
    curve = rates("slow_start", 10, 100)
    assert [curve[step] for step in (0, 150, 300, 650, 999)] == pytest.approx([0.1, 0.55, 1, 0.505, 0.01], abs=1e-4)


def test_cyclical_decay():
    curve = rates("cyclical_decay", 10, 100, floor=0)
    assert [curve[step] for step in (0, 200, 400, 600, 800, 999)] == pytest.approx([1, 0, 0.5, 0, 0.25, 0], abs=1e-4)
