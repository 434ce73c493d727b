"""torch-patterns build"""

import argparse
from pathlib import Path
from typing import Any


def register(commands: Any) -> None:
    parser = commands.add_parser("build", help="write solutions/ and notebooks/ from lessons/")
    parser.add_argument(
        "--check", action="store_true", help="write nothing; fail if a built file is out of date"
    )
    parser.add_argument("--repo", metavar="OWNER/NAME", help="store the GitHub repository that Colab opens")
    parser.add_argument("--ref", help="its tag or commit (default: the tag of this version)")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from autograder.publish import build
    from autograder.publish.colab import Repository

    if arguments.ref is not None and arguments.repo is None:
        raise ValueError("--ref goes with --repo OWNER/NAME.")
    repository = None
    if arguments.repo is not None:
        repository = Repository(arguments.repo, Repository.ref if arguments.ref is None else arguments.ref)
    root = build.find_checkout(Path.cwd())
    files = build.render(root, repository)
    changed = build.stale(files) if arguments.check else build.write(files)
    strays = build.strays(root, files)
    for path in changed:
        print(f"{'out of date:' if arguments.check else 'wrote'} {path.relative_to(root).as_posix()}")
    for path in strays:
        print(f"no lesson makes {path.relative_to(root).as_posix()}: move or delete it")
    if arguments.check and changed:
        print("Edit lessons/, never the built files, and run `torch-patterns build`.")
    if repository and not arguments.check:
        print(f"Colab opens {repository.name} at {repository.ref}. Commit these files and push that ref.")
    if not changed and not strays:
        print(f"All {len(files)} built files are up to date.")
    return int(arguments.check and bool(changed or strays))
