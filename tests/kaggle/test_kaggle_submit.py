"""`aptos upload` and `aptos submit`, against the stand-in. It only pretends to run the script here."""

import json
import os
import shutil
from pathlib import Path

import pytest
from helpers import tiny_model_file
from kaggle_helpers import KEY, site  # noqa: F401

from aptos import main
from aptos.utils.locks import only_process

DATASET, KERNEL = "alice/tiny-eye-weights", "alice/tiny-eye"
REPORT = {"format_version": 1, "photographs": 3, "fallbacks": {}, "dropped": [], "errors": [], "devices": ["cpu"]}


def report(**changes):
    return {"report.json": json.dumps(REPORT | {"seconds": 1.0} | changes)}


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    folder = tmp_path_factory.mktemp("template")
    main.flatten(tiny_model_file(folder / "tiny-eye.safetensors"), folder / "flat", owner="your-username", trial=False)
    return folder


@pytest.fixture
def kaggle(site, template):  # noqa: F811
    """The site, with the model `tiny-eye.safetensors` and its flattened folder `flat` in the working folder."""
    shutil.copytree(template, ".", dirs_exist_ok=True)
    site.set(output=report())
    return site


def counts(kaggle):
    """Versions of the dataset, versions of the kernel, and submissions."""
    state = kaggle.state
    versions = state["datasets"].get(DATASET, {}).get("version", 0)
    return versions, len(state["kernels"].get(KERNEL, [])), len(state["submissions"])


def test_the_whole_path_waits_for_each_step_and_submits_once(kaggle, cli):
    kaggle.set(slow=2)
    kaggle.fail("outage", times=2)
    result = cli("submit", "flat", "-m", message := "--it's $(mine); `really`")
    assert result.stdout == "Submission 1000: public score 0.812345, private score 0.912345\n"
    assert kaggle.dataset_files(DATASET, 1) == ["ensemble.json", "member-0.safetensors"]
    assert kaggle.state["kernels"][KERNEL][0]["datasets"] == {DATASET: 1}
    assert kaggle.state["submissions"][0]["description"].endswith(message)

    assert cli("submit", "flat").stdout == result.stdout
    assert counts(kaggle) == (1, 1, 1)
    kaggle.set(slow=0)
    kaggle.fail("stop_after_submission")
    cli("submit", "flat", "--again", status=130)
    assert "Submission 1001" in cli("submit", "flat", "--again").stdout
    assert counts(kaggle) == (1, 2, 2)


def test_new_weights_are_not_pushed_until_their_version_is_ready(kaggle, cli):
    assert cli("upload", "flat").stdout == f"{DATASET}\n"
    cli("upload", "flat/dataset")
    assert counts(kaggle) == (1, 0, 0)
    main.flatten(tiny_model_file(seed=1), "flat", name="tiny-eye", overwrite=True, trial=False)
    kaggle.set(slow=3)  # the old version is shown as ready meanwhile
    cli("submit", "flat")
    assert kaggle.state["kernels"][KERNEL][0]["datasets"] == {DATASET: 2}


def test_weights_that_were_replaced_on_kaggle_are_uploaded_again(kaggle, cli):
    cli("upload", "flat")
    kaggle.set(datasets={DATASET: kaggle.state["datasets"][DATASET] | {"version": 2}})
    cli("upload", "flat")
    assert counts(kaggle) == (3, 0, 0)


@pytest.mark.parametrize("place", ["at_dataset", "at_kernel", "before_submission", "after_submission", "at_score"])
def test_after_an_interruption_no_step_is_done_twice(kaggle, cli, place):
    kaggle.fail(f"stop_{place}")
    assert "aptos submit flat" in cli("submit", "flat", status=130).output
    assert "0.812345" in cli("submit", "flat").stdout
    assert counts(kaggle) == (1, 1, 1)


def test_a_lost_answer_is_never_a_reason_to_submit_again(kaggle, cli):
    kaggle.fail("answer_lost")
    kaggle.fail("no_list")
    cli("submit", "flat", status=1)
    assert "may have submitted already" in cli("submit", "flat", status=1).output
    assert "Submission 1000" in cli("submit", "flat").stdout
    assert counts(kaggle) == (1, 1, 1)


@pytest.mark.parametrize("faults", [["answer_lost", "no_list"], ["stop_at_kernel"]], ids=lambda faults: faults[0])
def test_repeating_a_command_with_again_submits_once_more_and_no_oftener(kaggle, cli, faults):
    cli("submit", "flat")
    for fault in faults:
        kaggle.fail(fault)
    for fault in faults:
        cli("submit", "flat", "--again", status=130 if fault.startswith("stop") else 1)
    cli("submit", "flat", "--again")
    assert counts(kaggle) == (1, 2, 2)


def test_an_older_kernel_cannot_pass_for_a_new_script(kaggle, cli):
    cli("submit", "flat")
    main.flatten("tiny-eye.safetensors", "flat", overwrite=True, trial=False, tta="none")
    assert "has not been pushed" in cli("submit", "flat", "--kernel-version", 1, status=1).output
    assert counts(kaggle) == (1, 1, 1)


def test_a_mistyped_owner_is_not_kept(kaggle, cli):
    cli("submit", "flat", "--owner", "alcie", status=1)
    cli("submit", "flat/dataset")
    assert counts(kaggle) == (1, 1, 1)


FAILURES = {
    "creation_error": "already in use",
    "skipping_folder": "Skipping folder",
    "upload_unsuccessful": "did not arrive",
    "silent datasets create": "not the answer",
    "dataset_failed": "status `failed`",
    "cancelled": "User cancelled operation",
    "old_client": "2.2.5 or later",
    "push_error": "Maximum batch GPU session count",
    "dataset_sources": "without its weights",
    "competition_sources": "lack its data",
    "kernel_sources": "not valid kernel sources",
    "other_slug": "does not resolve",
    "silent kernels push": "not the answer",
    "kernel_error": "the last words of the kernel",
    "kernel_cancelled": "CANCEL_ACKNOWLEDGED",
    "rules": "aptos2019-blindness-detection/rules",
    "daily_limit": "kaggle competitions submission-limits aptos2019",
}


@pytest.mark.parametrize("fault", FAILURES)
def test_each_failure_is_an_error_after_which_the_same_command_works(kaggle, cli, fault):
    kaggle.fail(fault)
    assert FAILURES[fault] in cli("submit", "flat", status=1).output
    assert counts(kaggle)[2] == 0
    cli("submit", "flat")
    assert counts(kaggle)[2] == 1


def test_each_failure_of_a_new_version_is_an_error(kaggle, cli):
    cli("upload", "flat")
    Path("flat/submit.json").unlink()
    for fault, words in {"version_error": "Quota exceeded", "tags": "not valid tags", "deleted": "was deleted"}.items():
        kaggle.fail(fault)
        assert words in cli("upload", "flat", status=1).output
    assert counts(kaggle) == (1, 0, 0)


def test_an_unknown_kernel_version_is_asked_for(kaggle, cli):
    kaggle.fail("no_version")
    assert "--kernel-version N" in cli("submit", "flat", status=1).output
    cli("submit", "flat", "--kernel-version", 1)
    assert counts(kaggle) == (1, 1, 1)


def test_a_scoring_error_is_shown_and_not_retried(kaggle, cli):
    kaggle.fail("scoring_error")
    for _ in range(2):
        assert "Submission Scoring Error" in cli("submit", "flat", status=1).output
    assert counts(kaggle) == (1, 1, 1)


def test_a_long_outage_ends_the_wait(kaggle, cli):
    kaggle.fail("outage", times=6)
    assert "503 Server Error" in cli("submit", "flat", status=1).output
    cli("submit", "flat")
    assert counts(kaggle) == (1, 1, 1)


def test_bad_output_is_not_submitted(kaggle, cli):
    outputs = {
        "is missing": {"submission.csv": None},
        "has the header id,grade": {"submission.csv": "id,grade\na,1\n"},
        "2 rows without an id and a grade": {"submission.csv": "id_code,diagnosis\na,1.0\nb,5\nc,4\n"},
        "repeats an id": {"submission.csv": "id_code,diagnosis\na,1\na,1\nb,1\n"},
        "3 rows for 4 ids": report(photographs=4),
        "2 of 3 photographs got the fallback grade (missing: 2)": report(fallbacks={"missing": 2}),
        "all 20 photographs have the grade 1": report(photographs=20)
        | {"submission.csv": "id_code,diagnosis\n" + "".join(f"{row},1\n" for row in range(20))},
        "met an error: CUDA error": report(errors=["CUDA error"]),
    }
    for words, output in outputs.items():
        kaggle.set(output=report() | output)
        assert words in cli("submit", "flat", status=1).output
    assert counts(kaggle) == (1, len(outputs), 0)
    kaggle.set(output=report(seconds=30, notes=["Member 0: Corrected for another camera."]))
    output = cli("submit", "flat").output
    assert "the hidden set would take 36.1 h" in output
    assert "Member 0: Corrected for another camera." in output


def test_a_folder_changed_by_hand_is_not_sent(kaggle, cli):
    path = Path("flat/kernel/kernel-metadata.json")
    path.write_text(path.read_text().replace('"enable_internet": false', '"enable_internet": true'))
    Path("flat/dataset/patients.csv").touch()
    Path("flat/dataset/member-0.safetensors").write_bytes(b"other")
    output = cli("submit", "flat", status=1).output
    assert all(words in output for words in ("enable_internet", "patients.csv", "member-0.safetensors has the hash"))
    assert "aptos flatten MODEL" in cli("upload", "tiny-eye.safetensors", status=1).output
    assert "--tta" in cli("submit", "flat", "--tta", "none", status=1).output
    assert kaggle.state["calls"] == []


def test_two_commands_cannot_work_on_one_folder(kaggle, cli):
    with only_process(Path("flat"), "test"):
        assert "another upload or submission" in cli("submit", "flat", status=1).output
    assert kaggle.state["calls"] == []


def test_a_dry_run_prints_the_plan_and_does_nothing(kaggle, cli):
    def files():
        return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}

    before = files()
    steps = cli("submit", "flat", "--dry-run", "--owner", "alice").stdout.splitlines()
    assert (len(steps), DATASET in steps[0], KERNEL in steps[2]) == (6, True, True)
    assert cli("submit", "tiny-eye.safetensors", "--dry-run").stdout.startswith("1. Flatten tiny-eye.safetensors into")
    assert (files(), kaggle.state["calls"]) == (before, [])

    kaggle.fail("stop_at_kernel")
    cli("submit", "flat", status=130)
    steps = cli("submit", "flat", "--dry-run").stdout.splitlines()
    assert [step.endswith("(done)") for step in steps] == [True, True, True, False, False, False]


def test_a_model_is_flattened_once_and_submitted_once(kaggle, cli):
    cli("submit", "flat")
    assert "already holds" in cli("submit", "tiny-eye.safetensors", "-o", "flat").output
    assert "--overwrite" in cli("submit", "tiny-eye.safetensors", "-o", "flat", "--tta", "none", status=1).output
    main.flatten("tiny-eye.safetensors", "flat", overwrite=True, trial=False)
    cli("submit", "flat")
    assert counts(kaggle) == (1, 1, 1)
    main.flatten("tiny-eye.safetensors", "flat", overwrite=True, trial=False, tta="none")
    cli("submit", "flat")
    assert counts(kaggle) == (1, 2, 2)


@pytest.mark.parametrize("source", ["KAGGLE_KEY", "KAGGLE_API_TOKEN", "access_token", "kaggle.json"])
def test_credentials_work_from_each_source_and_are_never_repeated(kaggle, cli, monkeypatch, source):
    monkeypatch.delenv("KAGGLE_KEY")
    if source != "KAGGLE_KEY":
        monkeypatch.delenv("KAGGLE_USERNAME")
    assert "kaggle auth login" in cli("submit", "flat", status=1).output
    if source.isupper():
        monkeypatch.setenv(source, KEY)
    else:
        path = Path(os.environ["HOME"], ".kaggle", source)
        path.parent.mkdir()
        path.write_text(json.dumps({"username": "alice", "key": KEY}) if source == "kaggle.json" else f"{KEY}\n")
    kaggle.fail("leak")
    failed = cli("upload", "flat", "--owner", "alice", status=1).output
    assert "[hidden]" in failed
    main.flatten("tiny-eye.safetensors", "new", trial=False)
    worked = cli("submit", "new").output
    assert counts(kaggle) == (1, 1, 1)
    assert KEY not in failed + worked + str(kaggle.state["calls"])
    assert not [path for path in Path().rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]


def test_the_2019_upload(kaggle, cli):
    run = Path("saved/aptos-EffNetb2-mse_loss-Ranger-lr=0.0008-a=0.7/0901_123456")
    (run / "checkpoints").mkdir(parents=True)
    for name in ("config.yaml", "checkpoint-epoch2.pth", "checkpoint-epoch4.pth", "checkpoint-epoch12.pth"):
        (run / "checkpoints" / name).write_text(name)
    assert "from: 2, 4, 12" in cli("upload", "-r", run, "-e", 3, status=1).output
    assert "kept no model" in cli("upload", "-r", run, status=1).output

    assert cli("upload", "-r", run, "-e", 2, "-e", 12).stdout == "alice/0901-123456\n"
    assert kaggle.dataset_files("alice/0901-123456", 1) == [
        *("checkpoint-epoch12.pth", "checkpoint-epoch2.pth", "config.yaml")
    ]
    metadata = json.loads(Path("upload", *run.parts[1:], "dataset-metadata.json").read_text())
    assert (metadata["subtitle"], metadata["licenses"]) == (run.parent.name, [{"name": "CC0-1.0"}])
    cli("upload", "--run-directory", run, "--epochs", 4)
    assert kaggle.dataset_files("alice/0901-123456", 2) == ["checkpoint-epoch4.pth", "config.yaml"]
    assert "403" in cli("upload", "-r", run, "-e", 4, "--owner", "bob", status=1).output


def test_the_2019_upload_takes_a_run_of_today(kaggle, cli):
    for name in ("config.yml", "fold-0/model.safetensors", "fold-1/model.safetensors", "fold-1/epoch-3.safetensors"):
        Path("saved/b2", name).parent.mkdir(parents=True, exist_ok=True)
        Path("saved/b2", name).write_text(name)
    cli("upload", "-r", "saved/b2")
    cli("upload", "-r", "saved/b2", "-e", 3)
    assert [kaggle.dataset_files("alice/aptos-b2", version) for version in (1, 2)] == [
        ["config.yml", "fold-0-model.safetensors", "fold-1-model.safetensors"],
        ["config.yml", "fold-1-epoch-3.safetensors"],
    ]


def test_an_old_client_sends_nothing_and_yields_to_a_recent_one_beside_aptos(kaggle, cli, monkeypatch):
    monkeypatch.setenv("STAND_IN_VERSION", "2.2.4")
    for source in ("flat", "tiny-eye.safetensors"):
        assert "bin/kaggle is kaggle 2.2.4" in cli("submit", source, status=1).output
    assert kaggle.state["calls"] == []
    (beside := kaggle.folder / "scripts/kaggle").parent.mkdir()
    beside.write_text(f'#!/bin/sh\nSTAND_IN_VERSION=2.2.5 exec "{kaggle.folder}/bin/kaggle" "$@"\n')
    beside.chmod(0o755)
    assert "0.812345" in cli("submit", "flat").stdout


def test_an_expired_key_that_hides_a_new_login_is_named(kaggle, cli, monkeypatch):
    (key := Path(os.environ["HOME"], ".kaggle/kaggle.json")).parent.mkdir()
    key.write_text(json.dumps({"username": "bob", "key": KEY}))
    key.with_name("credentials.json").write_text(json.dumps({"access_token": "fresh"}))
    kaggle.set(expired=[KEY])
    assert "unset KAGGLE_KEY and remove kaggle.json" in cli("upload", "flat", status=1).output
    monkeypatch.delenv("KAGGLE_KEY")
    monkeypatch.setenv("KAGGLE_USERNAME", "bob")
    key.unlink()
    assert cli("upload", "flat").stdout == f"{DATASET}\n"


def test_a_token_decides_the_owner_before_another_accounts_key(kaggle, cli, monkeypatch):
    monkeypatch.setenv("KAGGLE_USERNAME", "bob")
    monkeypatch.setenv("KAGGLE_API_TOKEN", "token-of-alice")
    assert cli("upload", "flat").stdout == f"{DATASET}\n"


def test_failures_whose_cause_the_client_hides(kaggle, cli):
    kaggle.set(reasons=True)  # so that an absent dataset is not called 403
    kaggle.fail("revoked", times=6)
    output = cli("submit", "flat", status=1).output
    assert "revoked" in output and "slug" not in output
    kaggle.fail("rules")
    assert "accept the rules" in cli("submit", "flat", status=1).output
    assert counts(kaggle) == (1, 1, 0)
