"""Every method against values from its authors' code, in the oracle that APTOS_SHARED holds."""

import json
import os

import pytest
import torch
from helpers import SHARED
from timm.layers import BatchNormAct2d
from torch import nn

from aptos.base.adaptation import Norms
from aptos.base.grades import DEFAULT_SCALE
from aptos.inference.adaptation import METHODS, ModelInfo, read_adaptation
from aptos.inference.adaptation.logits import head_adapter_for
from aptos.inference.adaptation.losses import entropy, marginal_entropy, view_weights
from aptos.inference.adaptation.memo import live_channels
from aptos.inference.adaptation.norms import set_statistics
from aptos.inference.adaptation.pooling import pool_views
from aptos.inference.views import view

pytestmark = pytest.mark.shared
ORACLE = json.loads((SHARED / "adaptation_oracle.json").read_text()) if os.environ.get("APTOS_SHARED") else None


def cases(key):
    found = ORACLE[key] if ORACLE else [{}]
    return pytest.mark.parametrize("case", found, ids=[case.get("name") or case.get("head") for case in found])


@pytest.fixture(params=[torch.float64, torch.float32], ids=["float64", "float32"])
def dtype(request):
    return request.param


def close(found, wanted, atol=0):
    tolerance = ORACLE["tolerance"][str(found.dtype).removeprefix("torch.")]
    tolerance = tolerance | {"atol": max(tolerance["atol"], atol)}
    torch.testing.assert_close(found.detach(), torch.tensor(wanted, dtype=found.dtype), **tolerance)


def flat(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])


class Network(nn.Module):
    """Its first batch norm is timm's kind, which holds the activation."""

    def __init__(self, head, dtype):
        super().__init__()
        state = ORACLE["network"]["trunk"] | ORACLE["network"]["heads"][head]
        self.conv1, self.bn1 = nn.Conv2d(3, 3, 3, padding=1, bias=False), BatchNormAct2d(3, act_layer=nn.SiLU)
        self.conv2, self.bn2 = nn.Conv2d(3, 4, 1, bias=False), nn.BatchNorm2d(4)
        self.dropout, self.fc = nn.Dropout(0.5), nn.Linear(4, len(state["fc.bias"]))
        self.to(dtype).load_state_dict({key: torch.tensor(v, dtype=dtype) for key, v in state.items()}, strict=False)

    def forward(self, images):
        features = nn.functional.silu(self.bn2(self.conv2(self.bn1(self.conv1(images)))))
        return self.fc(self.dropout(features.mean(dim=(2, 3))))


def batches(dtype):
    return torch.tensor(ORACLE["batches"], dtype=dtype)


def method(case, dtype, tta=1, **settings):
    checked = read_adaptation(settings)
    return METHODS[checked.method](ModelInfo(Network(case["head"], dtype), case["head"], tta=tta), checked)


def check_with_gradient(value, of, wanted):
    close(value, wanted["value"])
    close(torch.autograd.grad(value.sum(), of, retain_graph=True)[0], wanted["grad"])


def test_losses(dtype):
    logits = torch.tensor(ORACLE["losses"]["logits"], dtype=dtype, requires_grad=True)
    wanted = {case["name"]: case for case in ORACLE["losses"]["cases"]}
    found = {
        "entropy": entropy(logits),
        "opinion_k5": entropy(logits, come=True),
        "memo_entropy": marginal_entropy(logits, view_weights(logits, "entropy")),
        "memo_weighted": marginal_entropy(logits, view_weights(logits, "weighted")),
        "memo_cut_0.9": marginal_entropy(logits, view_weights(logits, "cut", 0.9)),
        "memo_cut_0.7": marginal_entropy(logits, view_weights(logits, "cut", 0.7)),
    }
    for name, value in found.items():
        check_with_gradient(value, logits, wanted[name])


@cases("bridge")
def test_bridge(case, dtype):
    outputs = torch.tensor(case["outputs"], dtype=dtype, requires_grad=True)
    adapter = head_adapter_for(case["head"], case.get("cuts", DEFAULT_SCALE.rounding), case.get("T", 0.15))
    logits = adapter.logits(outputs)
    close(logits, case["z"])
    close(adapter.answer(outputs), case["score"])
    check_with_gradient(entropy(logits), outputs, case["entropy"])
    check_with_gradient(entropy(logits, come=True), outputs, case["opinion"])


@cases("pooling")
def test_pooling(case, dtype):
    outputs, adapter = (
        torch.tensor(case["outputs"], dtype=dtype)[:, None],
        head_adapter_for(case["head"], DEFAULT_SCALE.rounding, 0.15),
    )
    for name, score in case["scores"].items():
        pool, weights = name.split("_")
        close(pool_views(outputs, adapter, pool, weights == "weighted"), [score])


def test_apoz():
    case = ORACLE["apoz"]
    assert live_channels(torch.tensor(case["features"]), case["tau"]).tolist() == case["keep"]


@cases("forward")
def test_batch_norm_modes(case, dtype):
    network = Network(case["head"], dtype).eval()
    set_statistics(network, Norms(method="bn", bn=case["bn"]))
    for _ in range(2):  # the first pass must leave nothing behind
        close(network(batches(dtype)[0]), case["outputs"])


@cases("tta")
def test_views_and_voting(case, dtype):
    for name, scores in case["scores"].items():
        vote = method(case, dtype, method="vote", views=case["views"], pool=name.split("_")[0])
        # Far past the last cut point the expected grade is flat, so its last bit moves the score that inverts it.
        close(vote(batches(dtype)[0]), scores, atol=1e-5 if case["head"] == "regression" else 0)


@cases("memo")
@pytest.mark.parametrize("momentum", [0, 0.9])
def test_memo(case, dtype, momentum):
    images = batches(dtype)[0][case["image_indices"]]
    settings = {key: case[key] for key in ("loss", "bn", "lr", "cut") if key in case}
    settings |= {"method": "memo", "views": "dihedral", "momentum": momentum}
    for prediction in ("marginal", "marginal_weighted"):
        memo = method(case, dtype, prediction=prediction, **settings)
        close(memo(images), [one[prediction] for one in case["images"]])

    memo, passes = method(case, dtype, **settings), []
    for image, wanted in zip(images, case["images"], strict=True):
        close(memo.loss(torch.cat([view(image[None], index) for index in range(8)])), wanted["loss"])
    memo.model.register_forward_hook(
        lambda model, _, outputs: passes.append((outputs, {key: p.clone() for key, p in model.named_parameters()}))
    )
    memo(images)
    for (outputs, _), wanted in zip(passes[1::2], case["images"], strict=True):
        close(outputs[0], wanted["single"])
    for key, values in case["params"].items():
        close(passes[-1][1][key].flatten(), values)


@cases("online")
def test_online_methods(case, dtype):
    about = ("name", "source", "head", "adapt", "steps", "fisher")
    online = method(case, dtype, **{key: value for key, value in case.items() if key not in about})
    if "fisher" in case:
        online.measure_fisher(batches(dtype)[:2])
        close(flat(online.fisher), case["fisher"])
    for images, wanted in zip(batches(dtype), case["steps"], strict=True):
        online.counts.clear()
        close(online.outputs(images), wanted["outputs"])
        assert (online.counts["kept"], online.counts["resets"]) == (wanted["kept"], wanted["reset"])
        adapted = {key: value for key, value in online.model.named_parameters() if value.requires_grad}
        assert list(adapted) == case["adapt"]
        close(flat(adapted.values()), wanted["params"])
