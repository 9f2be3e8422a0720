"""Training the runs of a sweep in turn. One that fails does not stop the others."""

import itertools
import logging
import sys
from collections.abc import Callable
from contextlib import nullcontext

from tqdm.contrib.logging import logging_redirect_tqdm

from aptos.analysis.sweep_figures import Outcome
from aptos.analysis.sweep_plan import Combination
from aptos.base.config import Config
from aptos.base.run import Run
from aptos.utils.errors import AptosError, first_line
from aptos.utils.progress import progress
from aptos.utils.signals import Interrupted

logger = logging.getLogger(__name__)

Outcomes = list[dict[int, Outcome | str]]  # for each combination and seed so far, the run's scores or why it failed


def _is_finished(run: Run, folds: list[int]) -> bool:
    return (run.path / "metrics.json").is_file() and set(folds) <= set(run.metrics["folds"])


def train_in_turn(
    combinations: list[Combination],
    seeds: int,
    complete: Callable[[Run, Config, list[int]], object],
    on_progress: Callable[[Outcomes], object],
) -> Outcomes:
    """`complete` trains some folds of a run. `on_progress` is called after each run that it was needed for."""
    outcomes: Outcomes = [{} for _ in combinations]
    # Every combination gets its first seed before any gets a second, so a sweep that is cut short still compares all.
    work = list(itertools.product(range(seeds), zip(combinations, outcomes, strict=True)))
    # On a terminal the bar stays below the runs' log, which would otherwise break into it.
    package, live = logging.getLogger("aptos"), sys.stderr.isatty()
    with logging_redirect_tqdm([package]) if live and package.handlers else nullcontext():
        for number, (place, (combination, own)) in enumerate(progress(work, "Sweep", len(work), "run"), 1):
            run, settings, finished = combination.runs[place], combination.seeded(place), False
            logger.info(f"Run {number} of {len(work)}: {combination.label}, seed {settings.seed}.")
            try:
                if finished := _is_finished(run, combination.folds):
                    logger.info(f"{run} has already finished.")
                else:
                    complete(run, settings, combination.folds)
                    if not _is_finished(run, combination.folds):
                        raise AptosError(f"{run} was stopped at training.max_hours, and is not finished.")
                own[place] = Outcome.of(run, combination.folds)
            except KeyboardInterrupt:
                raise Interrupted("Stopped. Run the same command again to go on.") from None
            except Exception as error:  # even a fault in a library must not cost the other runs their night
                expected = isinstance(error, AptosError)
                logger.error(f"That run failed, and the sweep goes on. {error}", exc_info=not expected)
                own[place] = f"seed {settings.seed}: {' '.join(str(error).split()) if expected else first_line(error)}"
            if not finished and number < len(work):
                on_progress(outcomes)
    return outcomes
