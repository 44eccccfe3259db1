"""Plans and runs, for people to read."""
