"""Names the known mistakes and harmless variations that give the same answer as a target."""

from kdtr.fixtures.op import Arrays, Golden

__all__ = ["diagnose"]


def diagnose(golden: Golden, outputs: Arrays) -> list[str]:
    """Every explanation of the conformed `outputs`, the most specific first."""
    return []
