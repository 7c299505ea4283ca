"""Checkpoints in the published layout. `tensors`, `reading` and `validation` import without PyTorch."""
