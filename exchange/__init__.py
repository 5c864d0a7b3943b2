"""Code that connects the ranks, and combines their gradients or weights during training.

This is the only package that imports Horovod or torch.distributed.
"""
