"""From a stored file to weights and their meaning."""
