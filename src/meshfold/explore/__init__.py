"""Sweeps: the same workloads, planned afresh on many variations of a machine."""
