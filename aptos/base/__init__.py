"""What every layer shares: the config schema, the run folder, the base model and the base trainer."""
