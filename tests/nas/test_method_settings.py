"""Tests of a search method's settings (--set) and of the metrics that it logs."""

import json
import math
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from hvdarts import search
from hvdarts.config.request import read_request
from hvdarts.nas import Method, Setting, load_supernet
from hvdarts.nas.method_settings import complete_settings, setting_values
from hvdarts.nas.options import SearchOptions
from hvdarts.runtime.exits import USER_ERRORS
from hvdarts.utils.errors import UsageError
from hvdarts.utils.options import OptionParser, check_value
from tests.nas.rig import stages_of
from tests.nas.test_method_resume import CANDIDATES, FLAGS, SIZES, write_method
from tests.nas.test_search import assert_same_search, search_here
from tests.support import checkpoint, error_message_of, read_jsonl

IMPORT = "from hvdarts.nas import Setting"
LOGGING = """weight = Setting(0.1, "Strength of the penalty")
offset = Setting(0)
def mixing(self, alpha, draws, progress):
    self.log(scoring=progress.purpose == "score")
    progress.purpose == "score" and self.log(validated=1)
    return alpha.softmax(-1)
def penalty(self, alpha, progress):
    entropy = -(alpha.softmax(-1) * alpha.log_softmax(-1)).sum(-1).mean()
    self.log(entropy=entropy, step=progress.step + self.offset, broken=float("nan"))
    return self.weight * entropy
def weights(self, alpha, progress):
    return alpha.softmax(-1)
def scores(self, alpha, progress):
    self.log(last_step=progress.step)
    return alpha
"""


class Typed(Method):
    rate = Setting(0.5)
    count = Setting(2)
    hard = Setting(False)


class Extended(Typed):
    count = Setting(3)
    label = Setting("a")


def parsed(*words):
    return OptionParser(SearchOptions, "", None).parse_options(words)


def test_logged_metrics_are_epoch_means_that_survive_a_stop_and_settings_are_fixed(photos, capsys):
    flags = [*FLAGS, "--data", photos, "--method", write_method(LOGGING, IMPORT), "--save"]
    search_here(*flags, "unbroken", "--set", "weight=0.3", "--set", "offset=100")
    assert "  weight = 0.3 (default 0.1): Strength of the penalty" in capsys.readouterr().out
    search_here(*flags, "run", "--set", "offset=1e2", "weight=.30", "--max-steps", 4)
    for changed, now in ((["--set", "weight=1", "offset=100"], 1), (["--set", "offset=100"], 0.1)):
        message = error_message_of(capsys, search.main, *flags, "run", *changed)
        assert f"--set weight (0.3 there, {now} here)" in message
    search_here(*flags, "run", "--resume", "--set", "offset=100")
    assert_same_search("run", "unbroken")
    first, second = (row["method"] for row in read_jsonl("run"))  # An epoch has three steps.
    assert (first["step"], second["step"], second["last_step"]) == (102, 105, 6)
    assert (first["scoring"], first["validated"]) == (0, 1) and first["broken"] is None
    assert first["entropy"] == pytest.approx(math.log(3), abs=0.01)
    events = [e for f in Path("run").glob("events.*") for e in LegacyEventFileLoader(str(f)).Load()]
    values = [(e.step, v.simple_value) for e in events for v in e.summary.value if "d/st" in v.tag]
    assert values == [(1, 102), (2, 105)]
    cell = json.loads(Path("run/genotype.json").read_text())
    assert cell["set"] == {"offset": "100", "weight": "0.3"} and load_supernet("run").genotype

    search_here("--config", "run/config.toml", "--set", "weight=0", "--save", "other")
    assert checkpoint("other")["options"]["set"] == ("offset=100", "weight=0")
    assert json.loads(Path("other/genotype.json").read_text())["settings"] != cell["settings"]
    assert read_jsonl("other")[-1]["weights"] != read_jsonl("run")[-1]["weights"]

    write_method(LOGGING + "added = Setting(True)", IMPORT)
    search_here(*flags, "run", "--resume", "--accept-changed-code", "--epochs", 3)
    assert checkpoint("run")["options"]["set"] == ("added=true", "offset=100", "weight=0.3")


def test_unknown_setting_is_refused_with_the_known_ones(photos, capsys):
    flags = [*FLAGS, "--data", photos, "--set", "wieght=1", "--save", "run"]
    message = error_message_of(
        capsys, search.main, *flags, "--method", write_method(LOGGING, IMPORT)
    )
    assert "weight (default 0.1), offset (default 0). Did you mean weight?" in message
    for recipe in ("darts", "random"):
        assert "has no settings" in error_message_of(
            capsys, search.main, *flags, "--recipe", recipe
        )


def test_settings_are_inherited_and_have_the_types_of_their_defaults():
    given = parsed("--set", "rate=1", "hard=TRUE", "--set=label=1,b=c")["set"]
    values = setting_values(Extended, given)
    assert values == {"rate": 1, "count": 3, "hard": True, "label": "1,b=c"}
    assert list(map(type, values.values())) == [float, int, bool, str]


def test_a_float_setting_may_be_infinite():
    assert setting_values(Typed, complete_settings(Typed, ("rate=inf",), ""))["rate"] == math.inf


@given(st.floats(-1e30, 1e30), st.integers(-(10**15), 10**15), st.booleans(), st.text('a ,="é1'))
def test_a_table_of_settings_keeps_its_exact_values(rate, count, hard, label):
    table = {"rate": rate, "count": count, "hard": hard, "label": label}
    stored = complete_settings(Extended, check_value(SearchOptions, "set", table, "set"), "")
    assert setting_values(Extended, parsed("--set", *stored)["set"]) == table


def test_flags_override_a_config_files_settings_one_by_one():
    Path("c.toml").write_text("[set]\nrate = 0.25\nhard = true\n")
    request = read_request(parsed("--config", "c.toml", "--set", "rate=2"), SearchOptions)
    assert request.merged.set == ("hard=true", "rate=2")


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["count=0.5"], "count takes a whole number, not '0.5'. It has the type of its default, 2"),
        (["rate=nan"], "rate takes a number"),
        (["hard=maybe"], "hard takes true or false"),
        (["rate", "1"], "--set takes NAME=VALUE"),
        (["rate=1", "--set", "rate=2"], "sets rate twice"),
    ],
)
def test_bad_value_is_refused(words, expected):
    with pytest.raises(UsageError, match=expected):
        complete_settings(Typed, parsed("--set", *words)["set"], "")


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("weights = Setting(1)", "already uses the name weights"),
        ("a = Setting(1)\ndef penalty(self, *_):\n    return 2 * Mine.a", "'int' and 'Setting'"),
        ("sizes = Setting([1])", "must be a bool, int, float or str"),
        ("a = Setting(1)\ndef __init__(self, *_):\n    self.a = 2", "only --set may change"),
        ("def __init__(self, *_):\n    self.log(a=1)", "while the method was being built"),
        ("def penalty(self, alpha, _):\n    self.log(a=alpha)", r"one number for a, not the shape"),
    ],
)
def test_misused_setting_or_log_is_refused_before_the_search(body, expected):
    with pytest.raises(USER_ERRORS, match=expected):
        stages_of(method=write_method(body, IMPORT), candidates=CANDIDATES, **SIZES).preflight()
