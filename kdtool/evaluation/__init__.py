"""The evaluation loop, predictors and probes."""
