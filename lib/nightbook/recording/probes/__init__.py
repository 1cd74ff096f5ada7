"""The parts of recording that load torch. They are imported only when a notebook uses torch."""
