"""Tables that give the accuracy of a trained cell, so that a search can be judged at once."""
