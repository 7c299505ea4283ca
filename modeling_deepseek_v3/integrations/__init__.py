"""Workarounds for other libraries, one file per library."""
