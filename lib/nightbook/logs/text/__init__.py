"""Logs that were printed for people to read: free text, tables, progress bars and tracebacks."""
