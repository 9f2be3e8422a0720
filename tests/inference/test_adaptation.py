"""What every method of test-time adaptation guarantees. Their arithmetic is in test_adaptation_oracle.py."""

import copy
from typing import get_args

import numpy as np
import pytest
import torch
import torchvision
from helpers import TINY, eye, predictor_of, read_csv, save_image, spoil, tiny_model_file, tiny_network, write_yaml
from torch import nn

import aptos
from aptos.base.adaptation import METHOD_SETTINGS, ViewSetName
from aptos.inference.adaptation import METHODS, adapt
from aptos.inference.adaptation.summary import collapsed_to
from aptos.inference.adaptation.view_sets import draw_views
from aptos.model.heads import HEADS
from aptos.utils.errors import AptosError

# Strong enough to move a random network, and with filters that let its photographs through.
OPEN = {"lr": 0.05, "bn": "batch", "batch_size": 8, "entropy_margin": 2}
STRONG = {
    "vote": {"views": "fundus", "random_views": 3},
    "bn": {"bn": "batch", "batch_size": 8},
    "memo": {"random_views": 3, "lr": 0.05, "momentum": 0.9, "steps": 2, "bn": "prior"},
    "tent": {"lr": 0.05, "bn": "batch", "batch_size": 8},
    "eata": {**OPEN, "cosine_margin": 2},
    "sar": {**OPEN, "reset_threshold": 0},
}
LEARNERS = ["memo", "tent", "eata", "sar"]


def strong(name, **more):
    return {"method": name, **STRONG[name], **more}


def eyes(number=8):
    crops = np.stack([eye(seed % 5, seed)[24:72, 24:72] for seed in range(number)])
    return torch.from_numpy(crops).permute(0, 3, 1, 2) / 255


@pytest.fixture
def photos(dataset):
    return sorted((dataset / "train_images").iterdir())[:16]


@pytest.fixture
def model():
    return aptos.load(tiny_model_file(), device="cpu")


def test_every_method_has_settings_and_a_name_on_the_command_line():
    assert set(METHODS) == set(METHOD_SETTINGS)


@pytest.mark.parametrize("name", STRONG)
def test_a_method_changes_the_scores_but_neither_the_model_nor_its_file(name, photos):
    file = tiny_model_file()
    stored, model = file.read_bytes(), aptos.load(file, device="cpu")
    network = model.members[0].network
    weights, plain = copy.deepcopy(network.state_dict()), model.predict(photos)
    adapted = model.predict(photos, adapt=strong(name))
    assert np.abs(adapted["score"] - plain["score"]).max() > 1e-3
    assert all(torch.equal(value, weights[key]) for key, value in network.state_dict().items())
    assert not any(layer._forward_pre_hooks or layer.training for layer in network.modules())
    assert model.predict(photos).equals(plain)
    assert file.read_bytes() == stored


@pytest.mark.parametrize("name", STRONG)
def test_a_model_in_training_mode_is_left_in_it_and_adapts_without_dropout(name):
    network = tiny_network(dropout=0.5)
    expected = adapt(network, name, **STRONG[name])(eyes())
    with torch.inference_mode():  # as a caller's evaluation loop would have it
        assert torch.equal(adapt(network.train(), name, **STRONG[name])(eyes()), expected)
    assert network.training
    assert all(weight.requires_grad and weight.grad is None for weight in network.parameters())


@pytest.mark.parametrize(
    "options",
    [
        {"tta": "dihedral"},
        {"adapt": strong("vote", weighted=True)},
        {"adapt": strong("vote", views="augmix_flip_crop")},
        {"adapt": strong("memo")},
        {
            "adapt": strong("memo", optimizer="adamw", momentum=0, lr=1e-4, prediction="marginal", apoz=True),
            "come": True,
        },
    ],
    ids=["dihedral", "vote", "augmix", "memo", "memo-adamw"],
)
def test_a_photograph_scores_the_same_in_any_order_and_company(options, model, photos):
    ids = [path.stem for path in photos[:6]]
    together = model.predict(photos, ids=ids, **options).set_index("id_code")["score"]
    backwards = model.predict(photos, ids=ids[::-1], batch_size=4, **options).set_index("id_code")["score"]
    assert backwards[ids].tolist() == pytest.approx(together.tolist(), abs=1e-5)
    assert model.predict(photos[3], **options)["score"][0] == pytest.approx(together[ids[3]], abs=1e-5)


@pytest.mark.parametrize("name", ["bn", "tent", "eata", "sar"])
def test_an_online_method_repeats_from_its_seed(name, model, photos):
    ids = [path.stem for path in photos]
    first = model.predict(photos, adapt=strong(name))
    backwards = model.predict(photos, ids=ids[::-1], adapt=strong(name))
    assert backwards["id_code"].tolist() == ids[::-1]
    assert backwards["score"].tolist() == first["score"].tolist()[::-1]
    assert model.predict(photos, adapt=strong(name, seed=1))["score"].tolist() != first["score"].tolist()


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("name", LEARNERS)
def test_every_head_learns_with_and_without_come(name, head):
    network, images = tiny_network(head=head), eyes(4)

    def second_answer(**settings):
        method = adapt(network, name, **{**STRONG[name], **settings})
        return [method(images) for _ in range(2)][-1]

    control, plain, come = second_answer(lr=0), second_answer(), second_answer(come=True)
    assert plain.shape == (4,) and plain.isfinite().all() and come.isfinite().all()
    assert not torch.equal(plain, control) and not torch.equal(come, control) and not torch.equal(come, plain)


def test_without_a_learning_rate_the_methods_are_their_controls(model, photos):
    def scores(**options):
        return model.predict(photos, **options)["score"].tolist()

    assert scores(adapt=strong("tent", lr=0)) == pytest.approx(scores(adapt=strong("bn")), abs=1e-5)
    assert scores(adapt=strong("memo", lr=0, bn="running")) == pytest.approx(scores(), abs=1e-5)
    assert scores(adapt={"method": "vote", "views": "rot90", "pool": "output"}) == pytest.approx(scores(), abs=1e-5)


@pytest.mark.parametrize("backbone", [TINY, "test_convnext"])
@pytest.mark.parametrize("name", LEARNERS)
def test_learning_moves_a_score_only_a_little_unless_a_rate_is_named(name, backbone, monkeypatch):
    monkeypatch.setattr(aptos.base.adaptation, "USUAL_RATE", 1)  # as in a network that is far more sensitive
    network, images = tiny_network(backbone=backbone, head="logits"), eyes(3)
    settings = {key: value for key, value in STRONG[name].items() if key not in ("lr", "bn")}

    def largest_change(**rate):
        method = adapt(network, name, tta=2, **settings, **rate)
        scores = [method(images) for _ in range(2)][-1]
        return (scores - adapt(network, "auto", tta=2).plain_answer(images)).abs().max().item()

    assert largest_change() == pytest.approx(0.02, abs=1e-5)
    assert largest_change(lr=1) > 0.04


def test_the_limit_is_narrower_where_the_cut_points_lie_close(monkeypatch, photos):
    monkeypatch.setattr(aptos.base.adaptation, "USUAL_RATE", 1)
    model = predictor_of([tiny_network()], cut_points=(1.8, 2, 2.3, 2.6))
    change = model.predict(photos, adapt={"method": "tent", "batch_size": 4})["score"] - model.predict(photos)["score"]
    assert change.abs().max() == pytest.approx(0.02 * 0.2, abs=2e-4)


@pytest.mark.parametrize("grade", [0, 1, 4])
def test_by_default_eyes_of_one_grade_are_not_pulled_towards_the_training_mix(grade, able_model):
    photos = [save_image(f"one/{number}.png", eye(grade, 1000 + number)) for number in range(24)]
    model = aptos.load(able_model)
    plain = model.predict(photos, tta="none")["score"]
    for name in ("bn", "tent", "eata", "sar", {"method": "vote", "random_views": 1}):
        assert (model.predict(photos, tta="none", adapt=name)["score"] - plain).abs().max() < 0.021, name


@pytest.mark.parametrize("name", METHODS)
def test_a_layer_norm_network_needs_no_further_option(name, photos):
    model = aptos.load(tiny_model_file(backbone="test_convnext", img_size=32))
    result = model.predict(photos[:2], adapt=name)
    assert result["status"].tolist() == ["ok", "ok"]
    assert ("no batch norm" in " ".join(result.attrs["adaptation"]["notes"])) == (name in ("bn", "auto"))


def test_batch_statistics_are_torchs_own_and_can_stop_after_the_first_layers():
    network, images = tiny_network(dropout=0), eyes()
    reference = copy.deepcopy(network)
    layers = [layer for layer in reference.modules() if isinstance(layer, nn.BatchNorm2d)]
    for number in (2, len(layers)):
        for layer in layers[:number]:
            layer.train()
        expected = reference(images)[:, 0].detach()
        torch.testing.assert_close(
            adapt(network, "bn", bn="batch", bn_layers=number)(images), expected, atol=1e-4, rtol=0
        )


@pytest.mark.parametrize("name", ["memo", "tent"])
def test_each_member_of_a_run_or_ensemble_adapts_by_itself(name, trained_run, photos):
    folds = [aptos.load(trained_run.fold(fold).model).predict(photos[:8], adapt=strong(name)) for fold in range(3)]
    whole = aptos.load(trained_run.path).predict(photos[:8], adapt=strong(name))
    assert whole["score"].tolist() == pytest.approx(np.mean([one["score"] for one in folds], axis=0), abs=1e-5)
    assert whole.attrs["adaptation"]["steps"] == sum(one.attrs["adaptation"]["steps"] for one in folds) > 0


def test_members_with_other_heads_crops_and_sizes_adapt_together(cli, photos):
    files = tiny_model_file("a.safetensors"), tiny_model_file("b.safetensors", head="logits", crop="ben", img_size=64)
    groups = [{"models": [str(file)], "weight": weight} for file, weight in zip(files, (3, 1), strict=True)]
    cli("ensemble", "-c", write_yaml({"groups": groups}), "-o", "both")
    first, second, both = (aptos.load(one).predict(photos, adapt=strong("sar"))["score"] for one in (*files, "both"))
    assert both.tolist() == pytest.approx((0.75 * first + 0.25 * second).tolist(), abs=1e-5)


def test_the_report_gives_the_grades_before_and_after_the_change_and_the_steps(cli, model, dataset):
    images, settings = dataset / "train_images", ["--adapt-set", "lr=0.05", "--batch-size", 8, "--seed", 3]
    settings += ["--adapt-set", "bn=batch"]
    result = cli("predict", "model.safetensors", images, "--scores", "s.csv", "--adapt", "tent", "--come", *settings)
    before, after = model.predict(images), model.predict(images, adapt=strong("tent", seed=3), come=True)
    assert read_csv("s.csv")["score"].tolist() == pytest.approx(after["score"].tolist(), abs=1e-4)
    lines = {line.split()[0]: line.split()[1:] for line in result.output.splitlines() if line.strip()}
    for title, table in (("Before", before), ("After", after)):
        assert list(map(int, lines[title])) == np.bincount(table["diagnosis"], minlength=5).tolist()
    change = np.abs(after["score"] - before["score"]).mean()
    # The last 5 of the 45 photographs join the fifth batch.
    assert f"mean change of score {change:.3f}; 5 steps, 0 resets" in result.output


def test_sar_counts_its_recoveries(model, photos):
    summary = model.predict(photos, adapt=strong("sar", reset_threshold=10)).attrs["adaptation"]
    assert summary["resets"] == summary["steps"] == 2


def test_eata_says_when_it_has_no_penalty_and_uses_one_when_it_can(model, dataset):
    images = dataset / "train_images"
    free = model.predict(images, adapt=strong("eata"))
    held = model.predict(images, adapt=strong("eata", fisher_images=images, beta=5))
    assert "ETA" in free.attrs["adaptation"]["notes"][0] and held.attrs["adaptation"]["notes"] == []
    assert np.abs(held["score"] - free["score"]).max() > 1e-4


def test_a_collapse_is_warned_of(dataset, caplog):
    network = tiny_network(head="logits")
    nn.init.normal_(network.fc.weight, std=0.3)
    model = aptos.load(tiny_model_file(head="logits"), device="cpu")
    model.members[0].network.load_state_dict(network.state_dict())
    gentle = model.predict(dataset / "train_images", adapt=strong("tent", lr=0, bn="running"))
    assert gentle.attrs["adaptation"]["collapsed_to"] is None and "collapsed" not in caplog.text
    ruined = model.predict(dataset / "train_images", adapt=strong("tent", lr=1, steps=20, batch_size=45, bn="running"))
    grade = ruined["diagnosis"].mode()[0]
    assert ruined.attrs["adaptation"]["collapsed_to"] == grade
    assert f"collapsed the grades towards {grade}" in caplog.text


@pytest.mark.parametrize(
    ("before", "after", "grade"),
    [
        ([50, 10, 25, 10, 5], [2, 3, 95, 0, 0], 2),
        ([85, 5, 5, 3, 2], [99, 1, 0, 0, 0], 0),
        ([90, 4, 3, 2, 1], [92, 3, 2, 2, 1], None),  # a screening set is mostly healthy to begin with
        ([2, 1, 1, 1, 0], [5, 0, 0, 0, 0], None),  # too few to judge
    ],
)
def test_what_counts_as_a_collapse(before, after, grade):
    assert collapsed_to(np.array(before), np.array(after)) == grade


def test_under_the_callers_autocast_memo_predicts_with_its_new_weights_and_then_forgets_them():
    torch.manual_seed(0)
    classifier, images = nn.Sequential(nn.Flatten(), nn.Linear(3 * 48 * 48, 5)), eyes(2)
    memo = adapt(classifier, "memo", views="rot90", lr=0.002)
    exact, plain = memo(images), classifier(images).softmax(dim=1)
    with torch.autocast("cpu", torch.bfloat16):
        rounded = memo(images)
    assert (rounded - exact).abs().max() < (plain - exact).abs().max() / 5


def test_a_step_that_is_not_finite_is_skipped():
    method, images = adapt(tiny_network(), "tent", lr=0.05), eyes()
    method(torch.full_like(images, torch.nan))
    assert (method.counts["skipped"], method.counts["steps"]) == (1, 0)
    assert torch.equal(method(images), adapt(tiny_network(), "tent", lr=0.05)(images))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--adapt", "vote", "--come"], "--adapt vote has none"),
        (["--come"], "--adapt none has none"),
        (["--adapt-set", "lr=1"], "Name a method with --adapt"),
        (["--adapt", "memo", "--adapt-set", "step=2"], "steps"),
        (["--adapt", "memo", "--adapt-set", "cut=1"], "cut"),
        (["--adapt", "eata", "--adapt-set", "fisher_images=nowhere"], "nowhere"),
        (["--adapt", "memo", "--adapt-set", "cut=0.5"], "cut does nothing with loss=entropy. Add loss=cut"),
        (["--adapt", "vote", "--adapt-set", "bn_layers=2"], "bn_layers does nothing with bn=running"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(options, message, cli, photos, tmp_path):
    assert message in cli("predict", tiny_model_file(), photos[0], *options, status=1).output
    assert not (tmp_path / "submission.csv").exists()


def test_a_method_that_diverges_is_blamed_and_not_the_photographs(dataset):
    with pytest.raises(AptosError, match="tent has diverged"):
        aptos.load(tiny_model_file()).predict(dataset / "train_images", adapt=strong("tent", lr=1e30))


def test_what_would_be_silently_ignored_is_refused(photos, tmp_path):
    with pytest.raises(AptosError, match="measure_fisher"):
        adapt(tiny_network(), "eata", fisher_images="training")
    with pytest.raises(AptosError, match=r"images in 0\.\.1"):
        adapt(tiny_network(), "memo")(4 * eyes(1) - 2)
    (tmp_path / "training").mkdir()
    (tmp_path / "training/bad.png").write_text("not a picture")
    with pytest.raises(AptosError, match=r"bad\.png"):
        aptos.load(tiny_model_file()).predict(photos[0], adapt=strong("eata", fisher_images="training"))


@pytest.mark.parametrize("backbone", ["test_convnext", "test_vit"])
def test_layer_norms_adapt_too(backbone):
    method = adapt(tiny_network(backbone=backbone), "sar", **STRONG["sar"])
    assert not torch.equal(method(eyes()), method(eyes()))


def test_bad_photographs_keep_their_rows_and_stay_out_of_the_batches(model, own_dataset):
    ids, bad = read_csv(own_dataset / "train.csv")["id_code"].tolist(), spoil(own_dataset)
    result = model.predict(own_dataset / "train_images", ids=ids, adapt=strong("tent"), on_error="fallback")
    assert result.set_index("id_code")["status"][list(bad.values())].tolist() == list(bad)
    assert sum(result.attrs["adaptation"]["grades_after"]) == len(ids) - len(bad)


def test_batch_statistics_of_a_handful_are_warned_of(model, caplog):
    model.predict(save_image("one.png", eye()), adapt=strong("bn"))
    assert "fewer than 8 photographs are unreliable" in caplog.text


@pytest.mark.parametrize("name", get_args(ViewSetName))
def test_a_view_set_starts_with_the_image_and_follows_its_own_generator(name):
    image, state = eyes(1)[0], torch.get_rng_state()
    views, again = (draw_views(image, name, 5, np.random.default_rng(1), 0) for _ in range(2))
    assert views.shape == ({"rot90": 4, "dihedral": 8}.get(name, 6), 3, 48, 48)
    assert torch.equal(views[0], image) and torch.equal(views, again)
    assert len(views.flatten(1).unique(dim=0)) == len(views)
    assert views.min() >= 0 and views.max() <= 1 + 1e-6
    assert torch.equal(torch.get_rng_state(), state)


def test_apoz_silences_the_features_that_most_views_lack():
    network, image = tiny_network(), eyes(1)
    turns = torch.cat([image.rot90(turn, (2, 3)) for turn in range(4)])
    features = network.backbone.pool(network.features(turns)).detach()
    live = (features <= 0).float().mean(dim=0) <= 0.5
    assert 0 < live.sum() < len(live)
    pruned = adapt(network, "memo", steps=0, views="rot90", apoz=True, apoz_threshold=0.5)(image)
    torch.testing.assert_close(pruned, network.fc(features[0] * live).detach())


@pytest.fixture(scope="module")
def resnet():
    torch.manual_seed(0)
    network = torchvision.models.resnet50(zero_init_residual=True)
    torch.optim.swa_utils.update_bn([eyes()], network)
    nn.init.normal_(network.fc.weight, std=0.3)  # confident enough for the papers' own entropy margin
    return network.eval()


def test_tent_on_a_resnet_50_with_1000_classes_is_the_papers_loop(resnet):
    reference = copy.deepcopy(resnet).train()
    norms = [layer for layer in reference.modules() if isinstance(layer, nn.BatchNorm2d)]
    optimizer = torch.optim.SGD([one for layer in norms for one in layer.parameters()], lr=2.5e-4, momentum=0.9)
    tent, answers = adapt(resnet, "tent"), []
    for _ in range(3):
        logits = reference(eyes())
        optimizer.zero_grad()
        torch.distributions.Categorical(logits=logits).entropy().mean().backward()
        optimizer.step()
        answers.append(tent(eyes()))
        torch.testing.assert_close(answers[-1], logits.detach().softmax(dim=1), atol=1e-3, rtol=0)
    assert (answers[-1] - answers[0]).abs().max() > 0.01


@pytest.mark.parametrize("name", ["memo", "eata", "sar"])
def test_the_other_methods_take_a_resnet_50(name, resnet):
    settings = {"views": "augmix", "random_views": 3, "bn": "prior"} if name == "memo" else {}
    method = adapt(resnet, name, come=True, **settings)
    probabilities = method(eyes(2 if name == "memo" else 8))
    assert probabilities.shape[1] == 1000 and method.counts["steps"] > 0
    torch.testing.assert_close(probabilities.sum(dim=1), torch.ones(len(probabilities)))


def test_sar_leaves_the_final_resolution_alone(resnet):
    sar = adapt(resnet, "sar")
    names = {layer: name for name, layer in sar.model.named_modules()}
    frozen = {names[layer] for layer in set(sar.norms) - set(sar.layers_to_adapt(torch.rand(2, 3, 64, 64)))}
    # The last stage's first norm comes before its stride.
    assert frozen == {names[layer] for layer in sar.norms if "layer4" in names[layer]} - {"layer4.0.bn1"}


def test_a_network_without_norm_layers_is_refused():
    with pytest.raises(AptosError, match="this network has none"):
        adapt(nn.Sequential(nn.Flatten(), nn.Linear(12, 3)), "tent", bn="running")


@pytest.mark.gpu
@pytest.mark.parametrize("name", STRONG)
def test_a_gpu_adapts_as_the_cpu_does(name, photos, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    settings = strong(name, lr=1e-3) if name in LEARNERS else strong(name)
    cpu, gpu = (aptos.load(tiny_model_file(), device=one).predict(photos, adapt=settings) for one in ("cpu", "cuda"))
    assert gpu["score"].tolist() == pytest.approx(cpu["score"].tolist(), abs=0.02)
