"""Device maps, and where experts live. `plan` and `planner` import without PyTorch."""
