"""Published measurements, as programs that the simulator can time. `data/README.md` has their sources."""
