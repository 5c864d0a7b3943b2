"""Runs several train.py commands, given as a JSON list, in one horovodrun launch."""

import json
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from hvdarts import train

if __name__ == "__main__":
    sys.exit(any(train.main(flags) for flags in json.loads(sys.argv[1])))
