"""Running sweeps. A `worker` claims trials and records them; its `crew` of processes trains and publishes."""
