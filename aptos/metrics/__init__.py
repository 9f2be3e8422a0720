"""Kappa and the other figures, their intervals, cut points and referral thresholds."""
