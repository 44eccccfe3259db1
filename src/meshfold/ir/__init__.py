"""The `tile` dialect (Kernels), the `flow` dialect (Programs), and what they mean."""
