"""Choosing trials: `planner` picks the study, `study` the parameters, and `racing` when to give up."""
