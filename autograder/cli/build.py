"""torch-patterns build"""

import argparse
from pathlib import Path
from typing import Any


def register(commands: Any) -> None:
    parser = commands.add_parser("build", help="write solutions/ and notebooks/ from lessons/")
    parser.add_argument(
        "--check", action="store_true", help="write nothing; fail if a built file is out of date"
    )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from autograder.publish import build

    root = build.find_checkout(Path.cwd())
    files = build.render(root)
    changed = build.stale(files) if arguments.check else build.write(files)
    strays = build.strays(root, files)
    for path in changed:
        print(f"{'out of date:' if arguments.check else 'wrote'} {path.relative_to(root).as_posix()}")
    for path in strays:
        print(f"no lesson makes {path.relative_to(root).as_posix()}: move or delete it")
    if arguments.check and changed:
        print("Edit lessons/, never the built files, and run `torch-patterns build`.")
    if not changed and not strays:
        print(f"All {len(files)} built files are up to date.")
    return int(arguments.check and bool(changed or strays))
