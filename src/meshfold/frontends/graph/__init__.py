"""Whole models: one graph form, its rewrites, its fusion into Kernels, and the memory between them."""
