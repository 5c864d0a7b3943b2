"""Communication between ranks, and the "exchange": how ranks combine their gradients or weights.

This is the only package that imports Horovod or torch.distributed.
"""
