"""The training loop, the start-up steps before it, and the task of training an image classifier."""
