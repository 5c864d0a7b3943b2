"""Tests of the exchange methods through train.py, including stopping and resuming."""

import itertools
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hvdarts import train
from hvdarts.exchange.options import ExchangeOptions
from hvdarts.exchange.rules import check_exchange_options
from hvdarts.tools import report
from hvdarts.utils.errors import UsageError
from hvdarts.utils.options import OptionParser, value_at
from tests.support import (
    FIXTURES,
    ROOT,
    TINY,
    TRAIN,
    as_args,
    assert_each_epoch_once,
    assert_same_run,
    checkpoint,
    error_message_of,
    folder_contents,
    launch_command,
    read_jsonl,
    run,
    run_many,
    train_in_process,
)

SCHEDULES = {
    "sync": "",
    "pull": "--exchange pull",
    "local": "--exchange local --local-steps 2",
    "overlap": "--exchange overlap --local-steps 2",
    "adaptive": "--exchange overlap --adaptive-steps",
    "bsp": "--exchange server",
    "asp": "--exchange server --consistency asp",
    "ssp": "--exchange server --consistency ssp --staleness 1",
}
CODECS = ("dense", "fp16", "qsgd", "topk", "change", "powersgd")
COMBINERS = ("mean", "median", "trimmed", "faba", "krum")
# One letter for each codec above: A allows any combiner, M only the mean, and - is refused.
ALLOWED = {
    "sync": "AAAMAM",
    "pull": "AAAMAM",
    "local": "AAAM-M",
    "overlap": "AAAM--",
    "adaptive": "MMMM--",
    "bsp": "AAAMA-",
    "asp": "MMMM--",
    "ssp": "MMMM--",
}
ALL = list(itertools.product(SCHEDULES, CODECS, COMBINERS))
# The schedules whose workers can be at different steps.
UNEVEN = ("adaptive", "asp", "ssp")


def is_allowed(schedule, codec, combiner):
    return ALLOWED[schedule][CODECS.index(codec)] in ("AM" if combiner == "mean" else "A")


def method_arguments(schedule, codec="dense", combiner="mean"):
    return [*SCHEDULES[schedule].split(), "--codec", codec, "--combiner", combiner]


def parse_exchange_flags(*flags):
    return OptionParser(ExchangeOptions, "", "").parse_options(as_args(*flags))


@pytest.mark.parametrize("ranks", [pytest.param(2, marks=pytest.mark.slow), 3])
def test_methods_match_worked_examples_and_synchronous_sgd_under_horovodrun(ranks):
    assert (
        run(launch_command(ranks, ROOT / "tests/ranks/methods.py")).count("all checks ran") == ranks
    )


def test_exactly_the_listed_combinations_are_accepted():
    for combination in ALL:
        flags = parse_exchange_flags(*method_arguments(*combination))
        if is_allowed(*combination):
            check_exchange_options(ExchangeOptions(**flags), 5, flags)
        else:
            with pytest.raises(UsageError, match=r"^--.* does not go with --.*: "):
                check_exchange_options(ExchangeOptions(**flags), 5, flags)


@given(st.dictionaries(st.integers(1, 30), st.floats(0.001, 1)), st.integers(0, 31))
def test_scheduled_option_values_change_at_their_epochs(changes, epoch):
    texts = [f"{start}:{value}" for start, value in sorted(changes.items())]
    ratios = parse_exchange_flags("--topk-ratio", ",".join(["0.5", *texts]))["topk_ratio"]
    latest = max((start for start in changes if start <= epoch), default=0)
    assert value_at(ratios, epoch) == pytest.approx(changes.get(latest, 0.5))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--exchange server", "leaves no worker"),
        ("--local-steps 4", "--local-steps has no effect: it needs --exchange local"),
        ("--codec qsgd --quant-bits 3", "Choose from: 2, 4, 8"),
        ("--codec topk --topk-ratio 0.1 3:0", "--topk-ratio must be above 0"),
        ("--codec topk --topk-ratio 3:0.1", "takes a first value"),
        ("--combiner krum", "needs at least 5 workers, but has 1"),
        ("--faulty 1", "leaves none of the 1 worker(s) honest"),
        ("--straggler 1:3", "names no worker"),
        ("--straggler 0", "must be RANK:FACTOR"),
        ("--codec topk --fp16-allreduce", "does not go with --codec topk"),
        ("--exchange overlap --adaptive-steps --ema", "--ema does not go with"),
    ],
)
def test_invalid_exchange_flags_are_refused_before_anything_is_written(
    photos, capsys, flags, message
):
    given = [*TINY, "--data", photos, "--save", "run", *flags.split()]
    assert message in error_message_of(capsys, train.main, *given)
    assert not Path("run").exists()


def test_the_default_run_neither_shows_nor_imports_the_methods(photos):
    main_help, exchange_help = (
        run([sys.executable, TRAIN, flag]) for flag in ("--help", "--help-exchange")
    )
    assert (
        "--help-exchange" in main_help and "--codec" not in main_help and "--codec" in exchange_help
    )
    flags = as_args(*TINY, "--data", photos, "--max-steps", 1, "--save", Path.cwd() / "run")
    code = "import sys; from hvdarts import train; train.main()\n"
    code += "sys.exit('hvdarts.exchange.methods' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, *flags], cwd=ROOT, check=True)
    assert (
        "exchange.jsonl" not in folder_contents("run")
        and checkpoint("run")["progress"]["step"] == 1
    )


def stop_and_resume(ranks, photos, cases, epochs):
    """Stop and resume a run for each case, check the results, and return the launch's output.

    A case is a schedule's name and its flags.
    """
    commands = []
    for i, (schedule, flags) in enumerate(cases):
        command = ["train", *TINY, "--data", photos, "--epochs", epochs, "--num-workers", 0, *flags]
        if schedule in UNEVEN:
            command += ["--global-batch-size", 8, "--straggler", "1:4"]
        stop_at = 1 if schedule == "overlap" else 2
        commands += [["stop-at", stop_at, *command, "--save", f"run{i}"]]
        # A worker may already be past a validation that the resume asks for.
        validation = ["--eval-steps", 3] if schedule in UNEVEN else []
        commands += [[*command, "--save", f"run{i}", *validation]]
        if schedule not in UNEVEN:
            commands += [[*command, "--save", f"unbroken{i}"]]
    errors, output = run_many(ranks, commands)
    assert errors == [None] * len(commands)
    assert output.count("Stopped by SIGUSR1") == output.count("Resuming from") == len(cases)
    seen = Counter(line for f in Path().glob("seen*") for line in f.read_text().splitlines())
    assert set(seen.values()) == {1}
    for i, (schedule, _) in enumerate(cases):
        if Path(f"unbroken{i}").exists():
            assert_same_run(f"run{i}", f"unbroken{i}")
        assert_each_epoch_once(f"run{i}", epochs)
        assert sum(line.startswith(f"run{i} ") for line in seen) in (60 * epochs, 63 * epochs)
        steps = [
            (r["rank"], r["step"]) for r in read_jsonl(f"run{i}", "exchange.jsonl") if r["step_s"]
        ]
        workers = range("server" in SCHEDULES[schedule], ranks)
        last = read_jsonl(f"run{i}")[-1]["step"]
        assert sorted(steps) == list(itertools.product(workers, range(1, last + 1)))
    return output


@pytest.mark.slow
def test_each_schedule_codec_and_combiner_stops_and_resumes(photos):
    cases = [
        ("sync", "change", "median", "--change-window 2 --change-alpha 0.1 --faulty 1"),
        ("pull", "powersgd", "mean", "--ema 0.9 --batch-size 2 --checkpoint-steps 3"),
        ("local", "qsgd", "faba", "--optimizer adam --peak-lr 0.001 --checkpoint-steps 1"),
        ("overlap", "dense", "krum", "--tolerate 0 --precision bf16"),
        ("adaptive", "fp16", "mean", ""),
        ("bsp", "change", "trimmed", "--tolerate 0"),
        ("asp", "topk", "mean", "--checkpoint-steps 2"),
        ("ssp", "dense", "mean", "--report-freq 1"),
    ]
    flags = [
        (case[0], [*method_arguments(*case[:3]), *case[3].split(), "--layers", 1]) for case in cases
    ]
    output = stop_and_resume(3, photos, flags, epochs=2)
    assert "the first 1 worker(s) corrupt every message" in output
    assert "rank 1 is made 4 times slower" in output
    assert "on 2 workers (CPU), global batch 12" in output
    assert max(row["lead"] or 0 for row in read_jsonl("run7", "exchange.jsonl")) <= 1


@pytest.mark.slow
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_every_allowed_combination_stops_and_resumes(photos, schedule):
    """Every case uses fp16 loss scaling and gradient accumulation."""
    cases = [
        (schedule, [*method_arguments(*case), *(["--tolerate", 0] if case[2] == "krum" else [])])
        for case in ALL
        if case[0] == schedule and is_allowed(*case)
    ]
    extra = ["--measure-exchange", "--precision", "fp16", "--batch-size", 2]
    ranks = 4 if schedule == "bsp" else 3
    stop_and_resume(ranks, photos, [(name, flags + extra) for name, flags in cases], epochs=1)


def test_resume_discards_per_worker_state_only_with_reset_exchange_state(photos, capsys):
    flags = [*TINY, "--data", photos, "--epochs", 2, "--save", "run"]
    train_in_process(*flags, "--codec", "qsgd", "--max-steps", 1)
    assert "holds a run with --codec qsgd, but" in error_message_of(capsys, train.main, *flags)
    train_in_process(*flags, "--codec", "topk", "--precision", "fp16", "--max-steps", 2, "--resume")
    assert "Changing from --codec qsgd to --codec topk" in capsys.readouterr().out
    train_in_process("--resume", "--data", photos, "--save", "run", "--max-steps", 3)
    before = folder_contents("run")
    message = error_message_of(capsys, train.main, *flags)
    assert "codec topk → dense" in message and "--reset-exchange-state" in message
    assert folder_contents("run") == before
    train_in_process(*flags, "--reset-exchange-state")
    assert "Discarding" in capsys.readouterr().out and len(read_jsonl("run")) == 2


def test_measurements_reach_the_files_and_the_report(photos, capsys):
    flags = [*TINY, "--data", photos, "--epochs", 1]
    train_in_process(*flags, "--save", "dense", "--measure-exchange")
    Path("own.toml").write_text('exchange = "local"\ncodec = "topk"\ntopk_ratio = 0.5\n')
    train_in_process(*flags, "--save", "local", "--config", "own.toml", "--max-steps", 4)
    with open("local/exchange.jsonl", "a") as file:
        file.write('{"from a step that was killed')
    train_in_process("--save", "local", "--config", "local/config.toml", "--max-steps", 99)

    size = checkpoint("dense")["cost"]["parameters"]
    assert {row["bytes_sent"] for row in read_jsonl("dense", "exchange.jsonl")} == {4 * size}
    steps = read_jsonl("local", "exchange.jsonl")
    assert [row["local_steps"] for row in steps] == [None, None, None, 4, None, 2]
    means = read_jsonl("local")[0]["exchange"]
    assert means["bytes_sent"] == pytest.approx(2 * 8 * (size // 2) / 6)
    assert means["step_s"] == pytest.approx(sum(row["step_s"] for row in steps) / 6)
    assert b"Exchange/bytes_sent" in next(Path("local").glob("events*")).read_bytes()
    capsys.readouterr()
    assert report.main(["dense", "local"]) == 0
    table = capsys.readouterr().out
    assert "Sent kB" in table and f" {4 * size / 1000:.2f} " in table and "topk" in table


def test_a_stored_run_of_format_1_keeps_its_exchange_state():
    shutil.copytree(FIXTURES / "format-1/run-with-exchange-state", "run")
    flags = ["--resume", "--save", "run", "--data", FIXTURES / "format-1/pack", "--no-cuda"]
    stored = checkpoint("run")
    train_in_process(*flags, "--max-steps", stored["progress"]["step"] + 1)
    before, after = (c["exchange"]["private"][0] for c in (stored, checkpoint("run")))
    assert after["recent"][0].equal(before["recent"][1])
    assert [row["step"] for row in read_jsonl("run", "exchange.jsonl")] == [1, 2, 3]
