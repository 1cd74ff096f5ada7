"""Holding a fast path against a float64 reference."""
