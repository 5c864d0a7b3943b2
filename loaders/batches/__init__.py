"""From indices to a batch on the device."""
