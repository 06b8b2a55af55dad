"""The programs behind `hpo ui` and the Compose stack."""
