"""How well the grades can be guessed without looking at the disease.

Where clinics with different cameras saw different patients, a network can score by knowing the camera.
"""

from collections.abc import Sequence

import numpy as np
from sklearn.ensemble import RandomForestRegressor
from sklearn.model_selection import GroupKFold, cross_val_predict

from aptos.images.quality import Measures

FOLDS = 5
MIN_GROUPS = 30
WORRYING = 0.2  # the lowest QWK that is warned of, however many photographs there are


def guess_scores(measures: Sequence[Measures], grades: np.ndarray, groups: np.ndarray) -> np.ndarray | None:
    """Cross-validated scores from size, shape and brightness; None with too few groups, or only one grade.

    Photographs with the same label in `groups` stay in one fold, so that remembering a copy earns nothing.
    """
    if len(np.unique(groups)) < MIN_GROUPS or len(np.unique(grades)) < 2:
        return None
    features = [(m.width, m.height, m.width / m.height, m.fill, m.roundness, m.brightness) for m in measures]
    forest = RandomForestRegressor(50, min_samples_leaf=5, max_depth=10, random_state=0)
    return cross_val_predict(forest, np.array(features), grades, groups=groups, cv=GroupKFold(FOLDS))


def worrying_qwk(groups: np.ndarray) -> float:
    """From this QWK on, a shortcut is neither chance nor negligible."""
    # By chance alone, QWK has a standard deviation of at most about 1 / sqrt(n).
    return max(WORRYING, 3 / len(np.unique(groups)) ** 0.5)
