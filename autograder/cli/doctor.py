"""torch-patterns doctor"""

import argparse
import json
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any


def register(commands: Any) -> None:
    parser = commands.add_parser("doctor", help="run a training script, and report its silent mistakes")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the findings to this file")
    parser.add_argument("--steps", type=int, metavar="N", help="end the script after N updates")
    parser.add_argument("--strict", action="store_true", help="exit with 1 if an error was found")
    parser.add_argument(
        "--ignore", action="append", default=[], metavar="ID", help="leave out these mistakes, as in a,b"
    )
    # One positional, so that everything after the script, even `--` or `--steps`, is the script's.
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGS...]")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from autograder.doctor.report import Report, known_ids
    from autograder.doctor.script import examine

    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command:
        raise ValueError("Name the script to run, as in: torch-patterns doctor train.py --lr 0.1")
    if arguments.steps is not None and arguments.steps < 1:
        raise ValueError(f"--steps must be at least 1, not {arguments.steps}.")
    report = Report(known_ids(each for listed in arguments.ignore for each in listed.split(",")))
    rank = os.environ.get("RANK", "0") if "LOCAL_RANK" in os.environ else "0"
    output = arguments.json.absolute() if arguments.json else None  # the script may change directory
    if output and (output.is_dir() or not output.parent.is_dir()):
        raise ValueError(f"--json cannot write {arguments.json}. Name a file in a folder that exists.")
    stream = sys.stderr

    status = examine(command[0], command[1:], report, arguments.steps)

    with suppress(ValueError, OSError):  # the script may have closed it
        sys.stdout.flush()
    if rank == "0":
        print(f"\n{report}", file=stream)
    elif report.errors:
        found = ", ".join(f"{entry.mistake} at {entry.file}:{entry.line}" for entry in report.errors)
        print(f"doctor: rank {rank}: {found}", file=stream)
    if output:
        output = output if rank == "0" else output.with_suffix(f".rank{rank}{output.suffix}")
        output.write_text(json.dumps(report.as_json(), indent=2) + "\n", encoding="utf-8")
    return status or int(arguments.strict and bool(report.errors))
