"""Sources → index → sampler → decode and crop (host) → augment (device)."""
