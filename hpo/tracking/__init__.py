"""Publishing sweeps to MLflow, and removing them again."""
