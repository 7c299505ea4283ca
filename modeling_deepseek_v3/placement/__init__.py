"""Device maps, and where experts live."""
