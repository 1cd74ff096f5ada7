"""The ground floor: this machine, its devices, packages, load and processes."""
