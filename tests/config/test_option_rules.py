"""Each option's field decides how a resume treats the option."""

from dataclasses import dataclass, field, fields

import pytest

from hvdarts.config.options import ResolvedTraining
from hvdarts.nas.options import ResolvedSearch
from hvdarts.utils.errors import UsageError
from hvdarts.utils.option_rules import Compare, Resume, Trait
from hvdarts.utils.options import option, options_with
from tests.config.test_notices_and_defaults import resumed


@dataclass(frozen=True)
class Base:
    width: int = option(1, "")
    log: str | None = option(None, "", Resume.MAY_CHANGE, Compare.NEVER)
    source: str = option("", "", Trait.NEEDED_AT_START, Trait.NOT_IN_PAPERS)


@dataclass(frozen=True)
class Narrowed(Base):
    log: str = field(default="")


@dataclass(frozen=True)
class Redeclared(Base):
    source: str = option("", "", Compare.BY_CONTENT)


@dataclass(frozen=True)
class Both(Narrowed, Redeclared):
    pass


def test_an_option_without_rules_is_fixed_and_compared():
    assert options_with(Base, Resume.FIXED) == {"width", "source"}
    assert options_with(Base, Compare.BY_VALUE) == {"width", "source"}
    assert options_with(Base, Trait.NEEDED_AT_START, Compare.NEVER) == {"source", "log"}


def test_a_subclass_keeps_an_options_rules_unless_it_declares_the_option_again():
    assert options_with(Both, Resume.MAY_CHANGE) == {"log"}
    assert options_with(Both, Compare.BY_CONTENT) == {"source"}
    assert options_with(Both, Trait.NEEDED_AT_START) == set()


@pytest.mark.parametrize("options_type", [ResolvedTraining, ResolvedSearch])
@pytest.mark.parametrize("rule_type", [Resume, Compare])
def test_every_option_has_exactly_one_rule_of_each_type(options_type, rule_type):
    names = [name for rule in rule_type for name in options_with(options_type, rule)]
    assert sorted(names) == sorted(field.name for field in fields(options_type))


@pytest.mark.parametrize(
    ("first", "second", "name", "expected"),
    [
        ("--report-freq 7", "--report-freq 9", "report_freq", 9),
        ("--report-freq 7", "", "report_freq", 100),
        ("--report-freq 7", "--resume", "report_freq", 7),
        ("--name a", "", "name", "a"),
        ("--name a", "--name b", "name", "b"),
        ("--max-steps 3", "--resume", "max_steps", None),
        ("--growth-epochs 5", "", "growth_epochs", 5),
        ("--arch DARTS", "--arch DARTS_V2", "arch", "DARTS"),
        ("--seed 3", "--resume", "seed", 3),
    ],
)
def test_a_resume_keeps_or_replaces_an_option_by_its_rule(first, second, name, expected):
    assert getattr(resumed(first, second), name) == expected


@pytest.mark.parametrize("second", ["", "--seed 4", "--seed 4 --resume"])
def test_a_resume_that_changes_a_fixed_option_is_refused(second):
    with pytest.raises(UsageError, match=r"--seed \(3 there, [04] here\)"):
        resumed("--seed 3", second)
