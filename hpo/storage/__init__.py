"""Where a sweep is kept: Optuna's database, the home folder and MLflow's artifacts."""
