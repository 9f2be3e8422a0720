"""Grade scales other than the five grades of retinopathy, through every command."""

import json
from pathlib import Path

import pytest
from helpers import TINY, read_csv, tiny_model_file, write_yaml
from sklearn.metrics import cohen_kappa_score, recall_score

import aptos
from aptos.base.grades import GradeScale

SMALL = [f"arch.type={TINY}", "arch.args.pretrained=false", "data.img_size=32", "data.folds=2"]
SMALL += ["training={epochs: 4, batch_size: 8, mixup: 0.2, tensorboard: false}", "optimizer.args.lr=0.005"]
SCALES = {
    "two": ("2", {0: 0, 1: 0, 2: 1, 3: 1, 4: 1}, 1, ("regression", "ordinal")),
    "four": (
        "calm,mild,bad,dire",
        {0: "calm", 1: "Mild", 2: "bad", 3: "dire", 4: 3},
        2,
        ("logits", "regression_logits"),
    ),
}


@pytest.mark.parametrize(("grades", "labels", "referable", "heads"), SCALES.values(), ids=SCALES)
def test_a_scale_goes_from_init_to_the_kernel(cli, forks, dataset, grades, labels, referable, heads):
    images, table, size = (
        dataset / "train_images",
        read_csv(dataset / "train.csv"),
        len(grades.split(",")) + (grades == "2"),
    )
    table.assign(diagnosis=table["diagnosis"].map(labels)).to_csv("labels.csv", index=False)
    truth = table["diagnosis"].clip(upper=3) if size == 4 else table["diagnosis"].map(labels)
    cli("init", "--labels", "labels.csv", "--images", images, "--grades", grades)
    for head in heads:
        cli("train", "-c", "config.yml", "-o", head, *(f"--set={one}" for one in (*SMALL, f"arch.args.head={head}")))
    cli("ensemble", *heads, "-o", "both")
    cli("export", "both", "-o", "both.onnx")
    model = aptos.load("both.onnx")
    assert (model.scale.size, model.scale.referable, len(model.cut_points)) == (size, referable, size - 1)

    cli("predict", "both.onnx", images, "--ids", "labels.csv", "--scores", "scores.csv", "--probabilities")
    found = read_csv("scores.csv")
    assert [name for name in found if name[1:].isdecimal()] == [f"p{grade}" for grade in range(size)]
    figures = json.loads(cli("evaluate", "submission.csv", "labels.csv", "--grades", grades, "--json").stdout)
    assert len(figures["confusion"]) == size
    assert figures["qwk"] == pytest.approx(
        cohen_kappa_score(truth, found["diagnosis"], labels=range(size), weights="quadratic")
    )
    assert figures["referable"]["sensitivity"] == recall_score(truth >= referable, found["diagnosis"] >= referable)

    cli("report", heads[0], "--mistakes", 1)
    page = Path("report.html").read_text()
    assert model.scale.names[-1] in page
    assert "Proliferative" not in page
    assert f"0 to {size - 1}" in cli("flatten", "both", "-o", "k", "--fallback-grade", size, status=1).stderr
    cli("flatten", "both", "-o", "k")  # it runs the script, which must agree with `predict`


def test_members_on_different_scales_are_refused_by_name(cli):
    models = [tiny_model_file("five.safetensors"), tiny_model_file("three.safetensors", scale=GradeScale(grades=3))]
    write_yaml({"groups": [{"models": list(map(str, models))}]}, "mixed.yml")
    message = cli("ensemble", "-c", "mixed.yml", "-o", "mixed", status=1).stderr
    assert "five.safetensors: 5 grades" in message
    assert "three.safetensors: 3 grades" in message


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (("--grades", 1), "from 2 to 20"),
        (("--grades", "a,A"), "its own"),
        (("--grades", 3, "--referable", 3), "1 to 2"),
    ],
)
def test_an_impossible_scale_gets_a_message(cli, dataset, options, complaint):
    assert complaint in cli("evaluate", dataset / "train.csv", dataset / "train.csv", *options, status=1).stderr
