"""Other frameworks' logs and KPI files, as run records."""

from nightbook.logs.reading import Log, read_log

__all__ = ["Log", "read_log"]
