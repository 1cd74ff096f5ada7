"""Comparing the traces of float64 steps, for replay and for `same`."""
