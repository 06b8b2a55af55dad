"""What a sweep gives back: the ensemble, its expected score, predictions and summaries."""
