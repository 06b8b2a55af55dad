"""The Python API. `hpo` itself exports its names."""
