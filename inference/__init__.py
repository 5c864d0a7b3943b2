"""Scoring and predicting with a trained network, and the loss and metrics that training shares."""
