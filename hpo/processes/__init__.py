"""Child processes that can be called, killed and replaced."""
