"""The Triton front end: a launch is traced to TTIR, lifted to named axes, and freed of its GPU blocks."""
