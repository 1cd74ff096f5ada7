"""Files with a fixed format: those of experiment trackers, JSON documents, and Paddle's KPI files."""
