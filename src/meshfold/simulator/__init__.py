"""Two executors of a split Program: one for values and one for time. Neither knows what kernel it runs."""
