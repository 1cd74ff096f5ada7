"""Judging the history of many nights: trends, changes of level, and whether a failure is new."""
