"""Using a trained checkpoint: scoring it, and predicting with it."""
