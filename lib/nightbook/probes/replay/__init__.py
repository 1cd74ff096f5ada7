"""Writing down a few float64 steps, for replay and for `same`."""
