"""The quicker depthwise layers and frozen stages give what plain torch gives."""

import copy

import pytest
import torch
from helpers import tiny_config, tiny_network
from safetensors.torch import load_file
from timm.layers import Conv2dSame
from torch import nn

import aptos
from aptos import AptosError
from aptos.model.depthwise import use_fast_backward
from aptos.trainer.cpu_layers import tune_layers
from aptos.trainer.early_stages import EarlyStages


@pytest.mark.parametrize("shape", [(5, 5), (8, 11), (9, 6)])
@pytest.mark.parametrize(("kind", "stride"), [(nn.Conv2d, 1), (nn.Conv2d, 2), (Conv2dSame, 2)])
@pytest.mark.parametrize("side", [3, 5])
def test_depthwise_gradients_are_torchs(kind, stride, shape, side):
    plain = kind(20, 20, side, stride, padding=side // 2, groups=20, bias=False)
    use_fast_backward(quick := copy.deepcopy(plain))
    assert type(quick) is not kind
    features = torch.randn(3, 20, *shape).contiguous(memory_format=torch.channels_last).requires_grad_()
    ours, theirs = (
        torch.autograd.grad(layer(features).sin().sum(), [features, layer.weight]) for layer in (quick, plain)
    )
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
    with torch.autocast("cpu", torch.bfloat16):
        outputs = quick(features)
    rough = torch.autograd.grad(outputs.sin().sum(), [features, quick.weight])
    for one, exact in zip(rough, theirs, strict=True):
        assert (one - exact).norm() < 0.02 * exact.norm()


@pytest.mark.parametrize("change", [{"groups": 2}, {"bias": True}, {"dilation": 2}, {"padding": 1}, {"kernel_size": 3}])
def test_other_convolutions_are_left_alone(change):
    use_fast_backward(layer := nn.Conv2d(4, 4, **{"kernel_size": 5, "padding": 2, "groups": 4, "bias": False} | change))
    assert type(layer) is nn.Conv2d


@pytest.mark.parametrize(
    ("backbone", "frozen"),
    [
        ("tf_efficientnet_lite0", ("conv_stem", "bn1", "blocks.0")),
        ("mobilenetv3_large_100", ("conv_stem", "bn1", "blocks.0")),
        ("test_resnet", ("conv1", "bn1", "layer1")),
    ],
)
def test_frozen_stages_act_as_the_same_layers_in_eval_mode(backbone, frozen):
    plain, images = tiny_network(backbone=backbone, img_size=64).train(), torch.rand(4, 3, 64, 64)
    tune_layers(quick := copy.deepcopy(plain))
    for name in frozen:
        plain.backbone.net.get_submodule(name).eval().requires_grad_(False)
    stages = EarlyStages(quick, 2)
    stages.freeze()
    quick.backbone.net.bn1.register_forward_hook(lambda *_: pytest.fail("a frozen batch norm was not folded"))

    ours, theirs = stages(images), plain(images)
    (ours.sum() + theirs.sum()).backward()
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=0)
    torch.testing.assert_close(quick.state_dict(), plain.state_dict(), atol=1e-3, rtol=1e-3)
    assert [one.grad is None for one in quick.parameters()] == [one.grad is None for one in plain.parameters()]


@pytest.mark.parametrize("timing", [{"training.freeze_stages_after": 2}, {"training.freeze_epochs": 1}], ids=str)
def test_the_stages_train_until_their_time_and_not_after(dataset, timing):
    settings = {"training.epochs": 3, "training.save_period": 1, "training.freeze_stages": 2}
    folder = aptos.train(tiny_config(dataset, settings | timing), "run").fold(0).path
    first, second, third = map(load_file, sorted(folder.glob("*epoch*.safetensors")))
    assert not any(torch.equal(first[key], second[key]) for key in first)
    for key in first:
        early = key.startswith(("backbone.net.conv_stem", "backbone.net.bn1", "backbone.net.blocks.0"))
        assert torch.equal(second[key], third[key]) == early, key


@pytest.mark.parametrize(("backbone", "message"), [("test_efficientnet", "has 6"), ("efficientnet-b0", "no stages")])
def test_too_many_stages_are_refused_before_a_run_folder_is_made(dataset, backbone, message, tmp_path):
    with pytest.raises(AptosError, match=f"training.freeze_stages is 7, but .*{message}"):
        aptos.train(tiny_config(dataset, {"arch.type": backbone, "training.freeze_stages": 7}), tmp_path / "run")
    assert not (tmp_path / "run").exists()
