"""Fitting the weights of an ensemble."""

import numpy as np
from scipy.optimize import nnls


def fit_weights(scores: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Non-negative weights that add up to 1, with the least squared error of `scores @ weights`.

    Squared error is smooth where QWK is a staircase, and so overfits less. `scores` is (photographs, members).
    """
    errors = (scores - truth[:, None]) / np.sqrt(len(truth))
    members = errors.shape[1]
    # Minimising |errors @ w|² + (sum(w) - 1)² gives a multiple of the constrained optimum.
    # The slight ridge shares the weight evenly between members that are the same.
    system = np.vstack([errors, 1e-3 * np.eye(members), np.ones(members)])
    weights = nnls(system, np.r_[np.zeros(len(system) - 1), 1])[0]
    return weights / weights.sum()
