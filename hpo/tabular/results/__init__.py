"""The ensemble, the estimate of its score, and the model that is delivered."""
