"""What runs on Kaggle. `flatten` joins `run.main` and all that it uses into one script."""
