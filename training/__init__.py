"""The training loop, a run's start-up, and the training step for image classifiers."""
