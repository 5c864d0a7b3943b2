#!/usr/bin/env python3
"""The `hvdarts` command, which runs one of the subcommands in `COMMANDS`."""

import importlib
import sys

from hvdarts.version import VERSION

# Each subcommand's module, and its line in --help.
COMMANDS = {
    "train": ("train", "Train a network, or resume its training"),
    "search": ("search", "Search for a cell, or resume a search"),
    "study": ("tools.study.command", "Run searches and trainings from one file, to a table"),
    "infer": ("infer", "Score a checkpoint, or apply it to images"),
    "check": ("tools.check", "Test this machine, the ranks and the data before a long job"),
    "describe": ("tools.describe", "Show a network's size and its cells"),
    "pack": ("tools.pack", "Pack a data set into a few large files"),
    "export": ("tools.export", "Write a checkpoint as ONNX, torch.export or safetensors"),
    "report": ("tools.report", "Compare runs in a table or a page"),
    "launch": ("scripts.launch", "Run a job so that signals become a clean save"),
    "install-horovod": ("scripts.install_horovod", "Build Horovod for the installed torch"),
}


def main(argv: list[str] | None = None) -> int:
    arguments = sys.argv[1:] if argv is None else argv
    if arguments and arguments[0] in COMMANDS:
        sys.argv[0] = f"hvdarts {arguments[0]}"
        return importlib.import_module(f"hvdarts.{COMMANDS[arguments[0]][0]}").main(arguments[1:])
    if arguments[:1] == ["--version"]:
        print(f"hvdarts {VERSION}")
        return 0
    if arguments and arguments[0] not in ("-h", "--help"):
        print(
            f"error: Unknown command {arguments[0]!r}. Use: {', '.join(COMMANDS)}.", file=sys.stderr
        )
        return 2
    print("usage: hvdarts COMMAND [flags]\n       hvdarts --version\n")
    print("\n".join(f"  {name:<17}{purpose}" for name, (_, purpose) in COMMANDS.items()))
    return 0 if arguments else 2


if __name__ == "__main__":
    sys.exit(main())
