"""The lean supernet."""
