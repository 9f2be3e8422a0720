"""Plumbing that knows nothing about retinas: errors, files, logs, devices, processes."""
