"""A stand-in for the `kaggle` program and the site behind it. It uses no network.

Its flags, rules and words follow the source of kaggle 2.2.5. What the server does is from Kaggle's docs and forums.
All that it knows lies in the folder $STAND_IN: `state.json`, the archives it serves, and the competition's data.
`faults` in the state switches on failures, each of which happens as often as its number says.
$STAND_IN_VERSION makes it an earlier release.
"""

import argparse
import csv
import json
import os
import re
import shutil
import signal
import sys
from pathlib import Path

HOME = Path(os.environ["STAND_IN"])
STATE = json.loads((HOME / "state.json").read_text())
VERSION = os.environ.get("STAND_IN_VERSION", "2.2.5")
USER = "alice"  # to whom every token and login belongs
WRONG_SLUG = "The most likely cause is a wrong kernel slug."  # said for 401 as for 403
# Runs the script as Kaggle would: without the package, without efficientnet-pytorch, and without a network.
OFFLINE = """
import runpy, sys
sys.modules.update(aptos=None, efficientnet_pytorch=None)
def guard(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        raise OSError("no network")
sys.addaudithook(guard)
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def save():
    (HOME / "state.json").write_text(json.dumps(STATE))


def fault(name):
    left = STATE["faults"].get(name, 0)
    STATE["faults"][name] = max(0, left - 1)
    return left > 0


def unauthorised():
    print("Authentication required to call the Kaggle API.\n\nRecommended: log in with\n    kaggle auth login")
    sys.exit(1)


def forbidden():
    """If the answer holds a reason, the client prints that in place of the status."""
    said = (
        "Permission denied"
        if STATE.get("reasons")
        else "403 Client Error: Forbidden for url: https://example.invalid/v1"
    )
    sys.exit(f"{said}\n\nYou don't have access to this resource.")


def authenticate():
    """In the client's order: a valid token, then any key, unchecked, then the stored login."""
    folder = Path.home() / ".kaggle"
    files = {path.name: path.read_text().strip() for path in folder.glob("*")}
    config = json.loads(files.get("kaggle.json", "{}"))
    config |= {name[7:].lower(): value for name, value in os.environ.items() if name.startswith("KAGGLE_")}
    token = config.get("api_token") or files.get("access_token") or files.get("access_token.txt")
    if token and token not in STATE.get("expired", ()):
        return {"username": USER, "auth_method": "ACCESS_TOKEN", "secret": token}
    if "username" in config and "key" in config:
        return {"username": config["username"], "auth_method": "LEGACY_API_KEY", "secret": config["key"]}
    if "credentials.json" in files:
        return {
            "username": USER,
            "auth_method": "OAUTH",
            "secret": json.loads(files["credentials.json"])["access_token"],
        }
    return None


def require(condition, message):
    if not condition:
        sys.exit(message)


def interrupt(name):
    """Ctrl-C, before the answer has reached the caller."""
    if fault(name):
        save()
        os.kill(os.getppid(), signal.SIGINT)
        signal.pause()


def download(options):
    name = options.ref.rpartition("/")[2]
    if "/" not in options.ref and fault("rules"):
        forbidden()
    data, target = (HOME / f"{name}.zip").read_bytes(), Path(options.p, f"{name}.zip")
    target.parent.mkdir(parents=True, exist_ok=True)
    have = target.stat().st_size if target.exists() else 0
    end = len(data) // 2 if (dropped := fault("dropped")) or fault("cut_off") else len(data)
    with target.open("ab") as file:
        STATE["bytes_served"] += file.write(data[have:end])
    print(" 50%|#####     | 1.0M/2.0M [00:01<00:01, 1.0MB/s]\r", end="", file=sys.stderr)
    require(not dropped, "Connection aborted, for url: https://example.invalid/a.zip?Signature=signed-secret")


def store_dataset(folder, ref):
    dataset = STATE["datasets"].setdefault(ref, {"version": 0})
    dataset.update(version=dataset["version"] + 1, failed=fault("dataset_failed"), waits=STATE["slow"])
    target = HOME / "datasets" / ref / str(dataset["version"])
    target.mkdir(parents=True)
    for path in Path(folder).iterdir():
        if path.is_dir() or fault("skipping_folder"):
            print(f"Skipping folder: {path.name}; use '--dir-mode' to upload folders")
        elif fault("upload_unsuccessful"):
            print(f"Upload unsuccessful: {path.name}")
        elif path.name != "dataset-metadata.json":
            shutil.copy(path, target)


def dataset_metadata(folder):
    metadata = json.loads(Path(folder, "dataset-metadata.json").read_text())
    require(20 <= len(metadata.get("subtitle", "x" * 20)) <= 80, "Subtitle length must be between 20 and 80 characters")
    if metadata["id"].partition("/")[0] != USER:
        forbidden()
    return metadata


def datasets_create(options):
    metadata = dataset_metadata(options.p)
    require(6 <= len(metadata["id"].split("/")[1]) <= 50, "The dataset slug must be between 6 and 50 characters")
    require(6 <= len(metadata["title"]) <= 50, "The dataset title must be between 6 and 50 characters")
    require(len(metadata["licenses"]) == 1 and metadata["licenses"][0]["name"], "Please specify exactly one license")
    require("_" not in metadata["title"], "400 Client Error: Bad Request")
    if metadata["id"] in STATE["datasets"] or fault("creation_error"):
        print("Dataset creation error: The requested slug is already in use by a dataset.")
    else:
        store_dataset(options.p, metadata["id"])
        print("Your private Dataset is being created. Please check progress at the site")


def datasets_version(options):
    ref = dataset_metadata(options.p)["id"]
    if ref not in STATE["datasets"]:
        forbidden()
    if fault("version_error"):
        print("Dataset version creation error: Quota exceeded")
    elif fault("tags"):
        print("The following are not valid tags and could not be added to the dataset: ['eyes']")
    else:
        store_dataset(options.p, ref)
        print("Dataset version is being created. Please check progress at the site")


def shown_version(ref):
    """While a new version is processed, the one before it is shown as ready."""
    dataset = STATE["datasets"][ref]
    return dataset["version"] - (dataset["waits"] > 0)


def datasets_status(options):
    if options.ref not in STATE["datasets"]:
        forbidden()
    interrupt("stop_at_dataset")
    dataset, version = STATE["datasets"][options.ref], shown_version(options.ref)
    status = "failed" if dataset["failed"] else "deleted" if fault("deleted") else "ready"
    status = status if version else "blobs_received"
    dataset["waits"] = max(0, dataset["waits"] - 1)
    print(json.dumps({"status": status, "current_version_number": version}) if options.format else status, end="")


def run_kernel(kernel, test_set, working):
    """Returns whether it ended well. Unless the state says `run_scripts`, it only pretends, which is much quicker."""
    working.mkdir(parents=True)
    if not STATE["run_scripts"]:
        ids = Path(HOME, test_set, "test.csv").read_text().split()[1:]
        files = {"submission.csv": "id_code,diagnosis\n" + "".join(f"{name},1\n" for name in ids), **STATE["output"]}
        for name, text in files.items():
            if text is not None:
                (working / name).write_text(text)
        kernel["log"] = "RuntimeError: the last words of the kernel\n"
        return not fault("kernel_error")
    import subprocess
    import tempfile

    with tempfile.TemporaryDirectory() as temporary:
        root, new = Path(temporary, "input"), STATE["layout"] == "new"
        for name in kernel["competitions"]:
            shutil.copytree(HOME / test_set, root / (f"competitions/{name}" if new else name))
        for ref, version in kernel["datasets"].items():
            shutil.copytree(HOME / "datasets" / ref / str(version), root / (f"datasets/{ref}" if new else ref[6:]))
        script = Path(temporary, "script.py")
        script.write_text(kernel["source"], "utf-8")
        environment = os.environ | {"KAGGLE_INPUT_DIR": str(root)}
        run = subprocess.run([sys.executable, "-c", OFFLINE, script], cwd=working, env=environment, capture_output=True)
    kernel["log"] = (run.stdout + run.stderr).decode()
    return run.returncode == 0


def kernels_push(options):
    metadata = json.loads(Path(options.p, "kernel-metadata.json").read_text())
    ref, source = metadata["id"], Path(options.p, metadata["code_file"]).read_text("utf-8")
    require(re.fullmatch(rf"{USER}/[a-z0-9-]{{5,}}", ref) and 5 <= len(metadata["title"]) <= 50, "Invalid id or title")
    require((metadata["language"], metadata["kernel_type"]) == ("python", "script"), "Invalid language or type")
    require(len(source.encode()) < 1_000_000, "400 Client Error: Bad Request")
    if fault("push_error"):
        print("Kernel push error: Maximum batch GPU session count of 2 reached.")
        return
    if metadata["title"] != ref.split("/")[1] or fault("other_slug"):
        print("Your kernel title does not resolve to the specified id. This may result in surprising behavior.")
    for kind in ("dataset", "competition", "kernel"):
        if fault(f"{kind}_sources") or (kind == "dataset" and set(metadata["dataset_sources"]) - {*STATE["datasets"]}):
            print(f"The following are not valid {kind} sources and could not be added to the kernel: ['x']")
    versions = STATE["kernels"].setdefault(ref, [])
    kernel = {
        "source": source,
        "internet": metadata.get("enable_internet", True),
        "competitions": metadata["competition_sources"],
        "datasets": {name: shown_version(name) for name in metadata["dataset_sources"] if name in STATE["datasets"]},
        "waits": STATE["slow"],
    }
    versions.append(kernel)
    worked = run_kernel(kernel, "visible", HOME / "output" / ref / str(len(versions)))
    kernel["status"] = "CANCEL_ACKNOWLEDGED" if fault("kernel_cancelled") else "COMPLETE" if worked else "ERROR"
    number = "" if fault("no_version") else f"{len(versions)} "
    print(f"Kernel version {number}successfully pushed.  Please check progress at the site")


def kernel_of(ref):
    name, _, version = ref.rpartition("/")
    require(not fault("revoked"), f"Cannot access kernel '{ref}' (Permission 'kernels.get' was denied). {WRONG_SLUG}")
    return STATE["kernels"][name][int(version) - 1]


def kernels_status(options):
    interrupt("stop_at_kernel")
    require(not fault("outage"), "503 Server Error: Service Unavailable")
    kernel = kernel_of(options.ref)
    status = "RUNNING" if kernel["waits"] else kernel["status"]
    kernel["waits"] = max(0, kernel["waits"] - 1)
    print(f'{options.ref} has status "KernelWorkerStatus.{status}"')
    if status == "ERROR":
        print('Failure message: "Your notebook threw an exception"')


def kernels_output(options):
    shutil.copytree(HOME / "output" / options.ref, options.p, dirs_exist_ok=True)
    pieces = [{"stream_name": "stderr", "time": 1.0, "data": kernel_of(options.ref)["log"]}]
    Path(options.p, f"{options.ref.split('/')[1]}.log").write_text(json.dumps(pieces))


def competitions_submit(options):
    interrupt("stop_before_submission")
    if fault("rules"):
        forbidden()
    kernel = kernel_of(f"{options.k}/{options.v}")
    allowed = kernel["status"] == "COMPLETE" and not kernel["waits"] and kernel["internet"] is False
    require(allowed and options.ref in kernel["competitions"], "400 Client Error: Bad Request")
    require(not fault("daily_limit"), "400 Client Error: Bad Request")
    ref, working = 1000 + len(STATE["submissions"]), HOME / "reruns" / str(len(STATE["submissions"]))
    valid = run_kernel(dict(kernel), "hidden", working) and not fault("scoring_error")
    if valid:
        header, *rows = csv.reader((working / options.f).read_text().splitlines())
        ids = (HOME / "hidden/test.csv").read_text().split()[1:]
        valid = header == ["id_code", "diagnosis"] and sorted(row[0] for row in rows) == sorted(ids)
        valid = valid and all(row[1:] in ([grade] for grade in "01234") for row in rows)
    STATE["submissions"].append({"ref": ref, "description": options.m, "valid": valid, "waits": STATE["slow"]})
    interrupt("stop_after_submission")
    require(not fault("answer_lost"), "Connection aborted.")
    if VERSION == "2.2.5":
        print(f"Submission ref: {ref}")
    print("4 submissions remaining today.")


def competitions_submissions(options):
    require(not fault("no_list"), "503 Server Error: Service Unavailable")
    rows = [{"ref": one["ref"], "description": one["description"]} for one in reversed(STATE["submissions"])]
    print(json.dumps(rows, indent=2) if rows else "No submissions found")


def competitions_submission(options):
    interrupt("stop_at_score")
    submission = STATE["submissions"][int(options.ref) - 1000]
    status = "PENDING" if submission["waits"] else "COMPLETE" if submission["valid"] else "ERROR"
    submission["waits"] = max(0, submission["waits"] - 1)
    print(f"Submission Ref:  {options.ref}\nStatus:          {status}")
    if status == "ERROR":
        print("Error:           Submission Scoring Error")
    public, private = ("0.812345", "0.912345") if status == "COMPLETE" else ("", "")
    print(f"Public Score:    {public}\nPrivate Score:   {private}\nDescription:     {submission['description']}")


def config_view(options):
    print("Configuration values from ~/.kaggle")
    print("- username: {username}\n- auth_method: {auth_method}\n- proxy: None".format(**authenticate()))


# Each command's function and arguments. Those in brackets are optional.
COMMANDS = {
    "competitions download": (download, "ref -p"),
    "competitions submit": (competitions_submit, "ref -k -v -f -m"),
    "competitions submissions": (competitions_submissions, "ref --format [--page-size]"),
    "competitions submission": (competitions_submission, "ref"),
    "config view": (config_view, ""),
    "datasets download": (download, "ref -p"),
    "datasets create": (datasets_create, "-p"),
    "datasets version": (datasets_version, "-p -m"),
    "datasets status": (datasets_status, "ref [--format]"),
    "kernels push": (kernels_push, "-p"),
    "kernels status": (kernels_status, "ref"),
    "kernels output": (kernels_output, "ref -p"),
}


def main():
    if sys.argv[1:] == ["--version"]:
        print(f"Kaggle CLI {VERSION}")
        return
    STATE["calls"].append(sys.argv[1:])
    command = " ".join(sys.argv[1:3])
    function, arguments = COMMANDS[command]
    parser = argparse.ArgumentParser(prog="kaggle", allow_abbrev=False)
    for name in arguments.split():
        parser.add_argument(name.strip("[]"), **({"required": True} if name.startswith("-") else {}))
    if command == "kernels output":
        parser.add_argument("-o", action="store_true")
    if command == "competitions submission" and VERSION != "2.2.5":
        parser.error("argument command: invalid choice: 'submission'")
    if fault("old_client"):
        parser.error("unrecognized arguments: --format json")
    options = parser.parse_args(sys.argv[3:])

    print("Warning: Your Kaggle API key is readable by other users on this system!")
    login = authenticate()
    if not login and command != "datasets download":
        unauthorised()
    if login and login["secret"] in STATE.get("expired", ()) and command != "config view":
        unauthorised()
    require(not fault("leak"), f"Invalid header value {login and login['secret']}")
    if fault("cancelled"):
        print("User cancelled operation")
    elif not fault(f"silent {command}"):
        function(options)


if __name__ == "__main__":
    try:
        main()
    finally:
        save()
