"""Making and changing baselines."""
