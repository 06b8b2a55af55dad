"""The worker, its processes, and the `Objective` protocol through which it runs trials."""
