"""Sequential Bayesian filtering that is right or loud, with no tuning."""
