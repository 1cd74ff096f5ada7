"""Running unchanged code so that it gives the same numbers on every machine."""
