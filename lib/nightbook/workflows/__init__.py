"""What the verbs do, built from jobs."""
