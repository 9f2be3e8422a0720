"""A run: its set-up, the training loop, callbacks, checkpoints and results."""
