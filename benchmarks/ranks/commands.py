"""Runs train.py several times in the same processes, so that horovodrun starts only once.

The single argument is a JSON list that holds one list of train.py flags for each training.
"""

import json
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from hvdarts import train

if __name__ == "__main__":
    sys.exit(any(train.main(flags) for flags in json.loads(sys.argv[1])))
