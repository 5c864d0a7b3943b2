"""Turns image indices into batches on the device: sampling, cropping, loading and augmentation."""
