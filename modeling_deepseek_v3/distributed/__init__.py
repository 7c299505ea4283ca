"""Expert parallelism, FSDP2 and pipeline stages on `torch.distributed`."""
