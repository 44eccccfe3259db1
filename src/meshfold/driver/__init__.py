"""From a source and settings to a Compiled. `compile.py` reads from top to bottom."""
