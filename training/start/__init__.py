"""How a launch starts: afresh, fine-tuned, resumed, or from another program's run."""
