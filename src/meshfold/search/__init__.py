"""Finds the best Plan: enumerate, rank by a closed-form model, then simulate the best few."""
