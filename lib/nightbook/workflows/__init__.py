"""The work behind each command, such as running a night or recording a baseline."""
