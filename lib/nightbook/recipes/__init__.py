"""Models, data sets and helpers of the bundled recipes."""
