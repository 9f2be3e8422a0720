"""What runs on Kaggle. `flatten` joins `run.run_kernel` and all that it uses into one script."""
