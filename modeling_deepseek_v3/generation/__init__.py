"""What `generate` gains: a captured decode step, MTP drafting and continuous batching."""
