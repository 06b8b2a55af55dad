"""The names of a sweep's files, in the home and in MLflow. They are part of the stored format."""

INPUTS = "table"  # the folder that a sweep is submitted with, and that every worker fetches
CURVES = "curves.json"  # in a trial's folder; it is written last, and becomes MLflow metrics
CHECKPOINT = "checkpoint"  # in a trial's folder; it leaves the home once MLflow has it
