"""From a config's sources to batches: the cache, folds, sampling and augmentation."""
