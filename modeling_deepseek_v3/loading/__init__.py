"""From the arguments of `from_pretrained` to a plan, from the plan to a model, and from the model back to files."""
