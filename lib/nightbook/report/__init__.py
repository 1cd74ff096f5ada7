"""Verdicts as figures, HTML, JUnit, Markdown and text."""
