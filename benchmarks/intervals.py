"""How often the 95% intervals of `evaluate --against` hold the true difference, in simulated clinics.

A patient's two eyes have one grade and alike errors, and the two models share part of their errors.
"""

import click
import numpy as np

from aptos.base.grades import DEFAULT_SCALE
from aptos.metrics.figures import COMPARED, Answers, compare_answers, qwk, referral_figures

MIX = [0.7, 0.1, 0.12, 0.04, 0.04]  # of the grades


def clinic(seed: int, patients: int, second_reader: bool) -> tuple[np.ndarray, Answers, Answers]:
    rng = np.random.default_rng(seed)
    truth = rng.choice(5, patients, p=MIX)
    shared, answers = truth + rng.normal(0, 0.4, patients), []
    for noise, has_scores in ((0.3, True), (0.6, not second_reader)):
        scores = (shared + rng.normal(0, noise, patients)).repeat(2) + rng.normal(0, 0.2, 2 * patients)
        grades = DEFAULT_SCALE.round(scores)
        answers.append(Answers(grades, grades >= 2, scores if has_scores else None, np.ones(2 * patients, bool)))
    return truth.repeat(2), answers[0], answers[1]


def true_figures(truth: np.ndarray, answers: Answers) -> dict[str, float | None]:
    return {"qwk": qwk(truth, answers.grades), **referral_figures(truth >= 2, answers.referred, answers.scores)}


@click.command(help=__doc__)
@click.option("--draws", default=500, show_default=True)
def main(draws: int) -> None:
    for patients, second_reader in ((60, False), (300, False), (150, True)):
        truth, *both = clinic(draws, 500_000, second_reader)
        first, second = (true_figures(truth, one) for one in both)
        true = {name: first[name] - second[name] for name in COMPARED if second[name] is not None}
        hits = {name: [] for name in true}
        for seed in range(draws):
            groups = np.arange(patients).repeat(2)
            found = compare_answers(*clinic(seed, patients, second_reader), DEFAULT_SCALE, groups)["differences"]
            for name, value in true.items():
                low, high = found[f"{name}_ci"]
                hits[name] += [] if low is None else [low <= value <= high]
        shares = ", ".join(f"{name} {np.mean(held):.1%}" for name, held in hits.items())
        click.echo(f"{patients} patients, against {'a reader' if second_reader else 'a model'}: {shares}")


if __name__ == "__main__":
    main()
