"""Judging the numbers of a whole run against those of the baseline, for quality and speed."""
