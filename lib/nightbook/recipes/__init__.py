"""Models, data sets and helpers of the bundled recipes."""

import warnings

warnings.filterwarnings("ignore", "IProgress not found")  # tqdm's remark on being imported in a kernel, by torch
