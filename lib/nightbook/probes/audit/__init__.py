"""The audit: rules that hold in any right training, watched over a few steps of the real one."""
