"""Comparing and bisecting revisions and environments."""
