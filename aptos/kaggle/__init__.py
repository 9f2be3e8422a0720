"""From Kaggle's data to a scored submission: the kernel's script, and the official client."""
