"""Tenstorrent's runtime and compiler on the wolfpine simulator, and all that it takes to make them meet."""
