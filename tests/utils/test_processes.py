"""Calls in processes of their own: what they log, how they fail, and that none outlives its parent."""

import logging
import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
from joblib import cpu_count

from aptos import AptosError
from aptos.utils.processes import run_in_processes
from aptos.utils.signals import Interrupted, interruptible, stop_requests


def until(happened):
    deadline = time.monotonic() + 60
    while not happened():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def meet(own, other):
    Path(own).write_text(os.environ["OMP_NUM_THREADS"])
    until(Path(other).exists)
    print("a library's chatter")
    logging.getLogger("aptos.trainer").warning("100%% of\n%s", own)


def work_until_stopped():
    with stop_requests() as stop:
        Path("working").touch()
        until(stop.is_set)
        Path("saved").touch()
    raise Interrupted


def fail(how):
    until(Path("working").exists)
    if how == "killed":
        signal.raise_signal(signal.SIGKILL)
    raise AptosError("It diverged.")


def count_cores():
    Path("cores").write_text(str(cpu_count()))


def test_calls_run_at_the_same_time_and_log_through_the_parent(caplog):
    run_in_processes({"a": partial(meet, "a", "b"), "b": partial(meet, "b", "a")}, jobs=2, threads=3)
    assert sorted(caplog.messages) == ["[a] 100% of\na", "[b] 100% of\nb"]
    assert Path("a").read_text() == "3"


@pytest.mark.parametrize(("how", "message"), [("error", "b: It diverged"), ("killed", "b: .* killed.* fewer --jobs")])
def test_a_failure_lets_the_others_save_and_starts_no_more(how, message):
    with pytest.raises(AptosError, match=message):
        run_in_processes(
            {"a": work_until_stopped, "b": partial(fail, how), "c": Path("started").touch}, jobs=2, threads=1
        )
    assert Path("saved").exists()
    assert not Path("started").exists()


def hold(name, until_started, device):
    Path(name).write_text(device)
    until(Path(until_started).exists)


def test_a_call_takes_the_device_that_has_become_free(forks):
    calls = {name: partial(hold, name, other) for name, other in {"a": "c", "b": "a", "c": "a"}.items()}
    run_in_processes(calls, jobs=2, threads=1, devices=["cuda:0", "cuda:1"])
    assert Path("a").read_text() != Path("b").read_text() == Path("c").read_text()


def test_a_call_sees_only_its_share_of_the_cores():
    run_in_processes({"a": count_cores}, jobs=2, threads=1)
    assert int(Path("cores").read_text()) == max(1, cpu_count() // 2)


def test_a_bug_leaves_its_traceback_in_the_log_and_is_not_blamed_on_memory(caplog):
    with pytest.raises(AptosError, match="a: its process ended with code 1") as failure:
        run_in_processes({"a": partial(divmod, 1, 0)}, jobs=1, threads=1)
    assert "memory" not in str(failure.value)
    assert "ZeroDivisionError" in caplog.text


def test_a_call_saves_and_stops_when_its_parent_is_killed():
    code = "from test_processes import *; run_in_processes({'a': work_until_stopped}, 1, 1)"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "TMPDIR": str(Path.cwd())}
    with subprocess.Popen([sys.executable, "-c", code], env=environment, stderr=subprocess.PIPE) as parent:
        until(Path("working").exists)
        parent.kill()
        assert parent.stderr.read() == b""  # which ends when the call's process does
    assert Path("saved").exists()


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (partial(os._exit, 1), "code 1 and left no error.*without --jobs"),
        (partial(signal.raise_signal, signal.SIGUSR1), "signal .* and left no error"),
        (partial(signal.raise_signal, signal.SIGKILL), "killed.*smaller training.batch_size"),
        (partial(bytearray, 2**60), "ran out of memory"),
    ],
)
def test_a_call_that_leaves_no_traceback_gets_advice_that_can_be_followed(call, words):
    with pytest.raises(AptosError, match=words):
        run_in_processes({"a": call}, jobs=2, threads=1)


def test_a_crash_is_explained_where_unix_signals_do_not_exist(monkeypatch):
    for name in ("SIGKILL", "SIGBUS", "pthread_kill"):
        monkeypatch.delattr(signal, name)
    with pytest.raises(AptosError, match="code 5 and left no error"), interruptible():
        run_in_processes({"a": partial(os._exit, 5)}, jobs=2, threads=1)


def test_sigterm_stops_a_program_as_ctrl_c_does():
    with pytest.raises(KeyboardInterrupt), interruptible():
        signal.raise_signal(signal.SIGTERM)
