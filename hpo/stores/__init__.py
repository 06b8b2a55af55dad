"""Where sweeps are kept: `database` and `ledger` own Optuna's storage, `tracker` owns MLflow, `files` the disk."""
