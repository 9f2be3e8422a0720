"""From trained models and photographs to scores."""
