"""The unit in which costs pass from the pricing to the event loop."""

TICKS = 1024
"""Expressions are in integers, so costs are counted in these parts of a cycle."""
