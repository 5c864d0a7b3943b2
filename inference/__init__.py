"""Scoring and predicting with a trained network. Training also uses the loss and metrics here."""
