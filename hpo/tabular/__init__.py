"""The objective that tunes models on a table. Only this package, and those above it, know tables."""
