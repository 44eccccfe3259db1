"""From a Kernel and a Plan to a Program, one small pass at a time."""
