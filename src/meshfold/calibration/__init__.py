"""Replays measured programs on the simulator, and fits a machine file's free constants to them."""
