"""Pure functions from run records and baselines to outcomes."""
