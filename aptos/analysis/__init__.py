"""Questions about models and data: evaluation, the audit, comparisons, ensemble weights and sweeps."""
