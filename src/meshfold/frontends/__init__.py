"""Sources of Kernels. Each front end hands its launches to whoever is listening."""
