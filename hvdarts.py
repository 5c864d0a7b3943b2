"""hvdarts searches for DARTS-style cells and trains their networks.

In a checkout, this file makes its own folder the package `hvdarts`, so that `python train.py`
works with nothing installed. A wheel holds the same file as `hvdarts/__init__.py`.
"""

import os

__path__ = [os.path.dirname(os.path.realpath(__file__))]
