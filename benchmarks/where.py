"""Where the time of a training step and of a prediction goes on a CPU, by torch's profiler. B2 at 256 px."""

import contextlib
import tempfile
from collections.abc import Callable

import speed_data
from speed_jobs import MODEL, files, training_step
from torch.profiler import profile

import aptos


def show(title: str, work: Callable[[], object]) -> None:
    work()
    with profile() as profiler:
        work()
    events = sorted(profiler.key_averages(), key=lambda event: -event.self_cpu_time_total)
    total = sum(event.self_cpu_time_total for event in events)
    print(title, *(f"{event.self_cpu_time_total / total:6.1%}  {event.key}" for event in events[:12]), sep="\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="aptos-") as folder, contextlib.chdir(folder):
        speed_data.write_photographs(8, None)
        speed_data.write_model_file()
        with training_step("cpu") as step:
            show("A training step", step)
        model = aptos.load(MODEL, device="cpu")
        show("Prediction, without the decoding threads", lambda: model.predict(files("many")))
