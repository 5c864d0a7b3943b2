"""Opens the benchmark that --benchmark names: a built-in table, or a user's CSV file."""

import os
from pathlib import Path

from hvdarts.nas.benchmark.nb201 import TABLES, read_nb201
from hvdarts.nas.benchmark.table import Benchmark
from hvdarts.nas.benchmark.user_table import read_user_table
from hvdarts.utils.errors import UsageError, suggestion


def load_benchmark(name: str) -> Benchmark:
    if name.lower() in TABLES:
        return read_nb201(name.lower())
    if not os.path.isfile(name):
        raise UsageError(
            f"The benchmark {name[:200]!r} is neither a built-in table nor a file. Give "
            f"{', '.join(TABLES)} or FILE.csv.{suggestion(name[:80], TABLES)}"
        )
    return read_user_table(Path(name))
