"""The Triton kernels. They import no torch, so that a process that compiles them starts quickly."""
