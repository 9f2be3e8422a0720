"""From label files and photographs to batches."""
