import os


def test_score(nightbook):
    nightbook.result(error=float(os.environ.get("LEVEL", 1)) + nightbook.seed % 5 / 1000, better="lower")
