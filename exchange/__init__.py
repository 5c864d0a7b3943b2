"""All that crosses ranks, and the only importer of Horovod and torch.distributed."""
