import pytest


def tiered(cases, *, quick, slow):
    """The first `quick` cases are quick tests, the next `slow` are slow, and the rest are full."""
    marks = [()] * quick + [pytest.mark.slow] * slow + [pytest.mark.full] * len(cases)
    return [pytest.param(case, marks=mark) for case, mark in zip(cases, marks, strict=False)]
