"""Data loading: find a data set's images and labels, split them, and turn them into batches.

`files` reads bytes and pixels, `labels` reads label files, `sets` detects the layout and makes the
splits, and `batches` samples, crops on the host and augments on the device.
"""
