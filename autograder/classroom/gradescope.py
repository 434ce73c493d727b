"""Makes a Gradescope autograder, and is its entry point there."""

import io
import sys
import zipfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from autograder import course, notebook_file
from autograder.classroom.choosing import choose, files_in, starters_of
from autograder.classroom.layout import SEED, SETTINGS, Assignment, Course
from autograder.grading.points import without_seed
from autograder.runner.lane import Lane
from autograder.runner.submission import Settings, grade_notebook
from autograder.storage import write_json

SETUP = """#!/usr/bin/env bash
set -eu
root="${AUTOGRADER_ROOT:-/autograder}"
python=python3
if ! python3 -c 'import ensurepip, sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
    apt-get update
    apt-get install -y python3.11 python3.11-venv && python=python3.11 || apt-get install -y python3-venv
fi
"$python" -m venv "$root/env"
pip=("$root/env/bin/python" -m pip install --quiet)
# The CPU build of torch is far smaller than the default one. A configured package source decides for itself.
if [ -z "${PIP_INDEX_URL:-}${PIP_FIND_LINKS:-}" ]; then
    "${pip[@]}" --index-url https://download.pytorch.org/whl/cpu "torch==TORCH" || true
fi
"${pip[@]}" "torch==TORCH" numpy matplotlib scikit-learn ipython ipywidgets cloudpickle filelock psutil
"$root/env/bin/python" -c 'import matplotlib.font_manager'
"""

RUN = """#!/usr/bin/env bash
root="${AUTOGRADER_ROOT:-/autograder}"
PYTHONPATH="$root/source" exec "$root/env/bin/python" -P -m autograder.classroom.gradescope "$root"
"""


def autograder_zip(taught: Course, assignment: Assignment) -> bytes:
    """It holds the grader, the assignment's source notebook and the course's seed."""
    from importlib.metadata import version

    taught.seed()
    package = Path(course.__file__).parent
    files = {
        f"autograder/{path.relative_to(package).as_posix()}": path for path in sorted(package.rglob("*.py"))
    }
    files |= {
        f"autograder/_course/notebooks/{each.notebook.name}": each.notebook for each in course.lessons()
    }
    for path in (taught.root / SETTINGS, taught.root / SEED, assignment.source, assignment.released):
        files[f"course/{path.relative_to(taught.root).as_posix()}"] = path
    contents = {name: path.read_bytes() for name, path in files.items()}
    scripts = {
        "setup.sh": SETUP.replace("TORCH", version("torch").partition("+")[0]).encode(),
        "run_autograder": RUN.encode(),
    }
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, content in (scripts | contents).items():
            member = zipfile.ZipInfo(name)
            member.create_system, member.external_attr = 3, (0o100755 if name in scripts else 0o100644) << 16
            archive.writestr(member, content, zipfile.ZIP_DEFLATED)
    return packed.getvalue()


def results(root: Path) -> dict[str, Any]:
    """With no score at all if the submission cannot be graded, so that it is not taken for a 0."""
    taught = Course.open(root / "source" / "course")
    [assignment] = taught.assignments()
    paper, seed = assignment.paper(), taught.seed()
    try:
        path, notes = choose(files_in(root / "submission"), paper, starters_of(assignment.released))
    except notebook_file.Unreadable as error:
        return {"output": f"This could not be graded. {error}"}
    with closing(Lane("cpu", [paper])) as lane:
        report = grade_notebook(lane, path, Settings(seed, hidden=(taught.root,)), paper)
    if report.unconfined:
        print(f"Not sandboxed, because {report.unconfined}.")  # only the instructor sees this stream
    if not report.graded:
        return {"output": " ".join(["This could not be graded.", *report.problems])}
    tests = [
        {
            "name": mark.verdict.exercise,
            "score": mark.score,
            "max_score": mark.max_score,
            "output": without_seed(str(replace(mark.verdict, printed="")), seed),
            "visibility": "visible",
        }
        for mark in report.marks
    ]
    return {"output": without_seed("\n".join(notes + report.problems), seed), "tests": tests}


if __name__ == "__main__":
    write_json(Path(sys.argv[1], "results", "results.json"), results(Path(sys.argv[1]).resolve()))
