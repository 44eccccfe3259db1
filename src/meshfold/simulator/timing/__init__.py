"""The timing simulator: a discrete-event run of a Program's rolled loops, compiled by Numba."""
