"""Which study runs next, with which parameters, and when its trial is pruned."""
