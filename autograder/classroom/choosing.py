"""Picks, from all that a student handed in, the one notebook to grade."""

from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from autograder import notebook_file
from autograder.classroom.archives import is_clutter
from autograder.notebook_file import Unreadable
from autograder.runner.names import names_in
from autograder.runner.paper import Paper
from autograder.runner.plan import code_cells, evidence


def files_in(folder: Path) -> list[Path]:
    inside = (path for path in folder.rglob("*") if path.is_file() and not path.is_symlink())
    return sorted(
        path for path in inside if not is_clutter(PurePosixPath(path.relative_to(folder).as_posix()))
    )


def may_be_notebook(name: str) -> bool:
    return ".ipynb" in name.lower() or PurePosixPath(name).suffix.lower() in ("", ".json", ".txt")


def choose(files: Sequence[Path], paper: Paper, starters: set[str]) -> tuple[Path, list[str]]:
    """The notebook, and notes on the other files. Raises Unreadable where the choice would be a guess.

    `starters` holds the released notebook's cells. A copy with none of the student's answers gives way to
    one with some, and so does a copy whose answers all stand in another.
    """
    lesson, answers = paper.lesson, {name for names in paper.lesson.answers.values() for name in names}
    work: dict[Path, frozenset[str]] = {}
    broken, others = [], []
    for path in (each for each in files if may_be_notebook(each.name)):
        try:
            notebook = notebook_file.load(path)
        except Unreadable as error:
            broken += [f"{path.name}: {error}"] if ".ipynb" in path.name.lower() else []
            continue
        signs = evidence(notebook)
        likeliest = max(signs, key=signs.__getitem__)
        if 2 * signs[lesson.name] <= signs[likeliest]:
            others.append(
                f"{path.name} is lesson {likeliest}."
                if signs[likeliest]
                else f"{path.name} has none of the exercises."
            )
            continue
        cells = (cell.source.strip() for cell in code_cells(notebook).values())
        work[path] = frozenset(
            code for code in cells if code not in starters and names_in(code).binds & answers
        )
    fullest = {
        own: path for path, own in reversed(work.items()) if not any(own < other for other in work.values())
    }
    if len(fullest) > 1:
        names = " and ".join(sorted(path.name for path in fullest.values()))
        raise Unreadable(f"{names} hold different answers. Remove the one that should not count.")
    if not fullest or (broken and not any(fullest)):
        handed_in = f"Handed in: {', '.join(path.name for path in files) or 'nothing'}."
        raise Unreadable(
            " ".join(broken or [f"There is no notebook of {lesson.name}.", *(others or [handed_in])])
        )
    return next(iter(fullest.values())), broken


def starters_of(released: Path) -> set[str]:
    try:
        return {cell.source.strip() for cell in notebook_file.cells_of(notebook_file.load(released))}
    except Unreadable as error:
        raise ValueError(f"{released}: {error} Run `class release` to make it again.") from None
