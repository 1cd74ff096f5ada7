"""Facts about this machine: its devices, packages, load and processes."""
