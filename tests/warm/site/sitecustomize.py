"""Each Python that a test starts imports this. Very old ones must be able to read it too."""

import atexit
import gc
import os
import sys

# Collecting garbage while importing torch, and again on the way out, is a third of a toy training's time.
gc.set_threshold(100000)
if hasattr(gc, "freeze"):
    atexit.register(gc.freeze)

if "NIGHTBOOK_TEST_SERVERS" in os.environ and sys.version_info >= (3, 11) and "NIGHTBOOK_PROBE" not in os.environ:
    __import__("stand_in").hand_over()
    del sys.modules["stand_in"]
