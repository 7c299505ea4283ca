"""The training recipe of the paper, and LoRA on experts."""
