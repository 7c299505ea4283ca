"""Checkpoints in the published layout. PyTorch is imported only to read or write values."""
