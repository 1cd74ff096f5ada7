"""Nightbook inside pytest."""

FIXTURE = "nightbook"
TRIAL = "_nightbook_trial"  # the attribute of a test item while it runs
