"""Whether a run is sound, which needs no baseline."""
