"""From what the audit saw to its findings."""
