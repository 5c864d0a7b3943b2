"""Low-level image access: list image files, cache the listings, and read and decode images."""
