"""The Machine: hardware as data."""
