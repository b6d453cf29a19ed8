"""Several processes on torch.distributed."""
