"""A training to look at, as a function or a command, and the checks that look at one."""
