"""Translating the 2019 project's configs and checkpoints."""
