"""Data loading: find a data set's images and labels, split them, and turn them into batches.

`files` reads bytes and pixels, and `labels` reads label files. `sets` detects how a data set is
stored and makes its splits. `batches` samples the images, crops them on the host and augments them
on the device.
"""
