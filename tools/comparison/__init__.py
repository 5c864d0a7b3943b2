"""The parts of `hvdarts report`."""
