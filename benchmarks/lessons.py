"""Runs each solution notebook in a fresh kernel: python benchmarks/lessons.py [LESSON...]

Targets, on two cores: 15 s on average, 30 s and 1.5 GB at most, and 1 s for a control's redraw.
The time runs from the kernel's start to the last cell. Memory is the peak over the kernel and its
children, with shared pages counted once (PSS) on Linux. Redraws are timed afterwards, for every
option of every control. `cpu` is the kernel's own processor time, which a busy machine changes less.
"""

import contextlib
import statistics
import sys
import tempfile
import threading
import time

import nbformat
import psutil
from nbclient import NotebookClient

from autograder import course

TIME_REDRAWS = """
import gc as _gc, time as _time
from autograder.visuals.controls import Explorer as _Explorer

_cpu, _slowest = _time.process_time(), 0.0
for _explorer in [thing for thing in _gc.get_objects() if type(thing) is _Explorer and thing.widgets]:
    for _name, _control in _explorer.controls.items():
        for _option in [*_control.options, _control.default]:
            _start = _time.perf_counter()
            _explorer.widgets[_name].value = _option
            _slowest = max(_slowest, _time.perf_counter() - _start)
            assert _explorer.error is None, _explorer.error
print(_cpu, _slowest)
"""


def children_bytes() -> int:
    total = 0
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            total += child.memory_full_info().pss if sys.platform == "linux" else child.memory_info().rss
    return total


def measure(lesson: course.Lesson) -> tuple[float, float, float, float]:
    """Seconds, processor seconds, gigabytes, and the slowest redraw's seconds."""
    notebook = nbformat.read(lesson.solution, 4)
    notebook.cells.append(nbformat.v4.new_code_cell(TIME_REDRAWS))
    samples, cell_starts, done = [0], [], threading.Event()

    def sample() -> None:
        while not done.wait(0.25):
            samples.append(children_bytes())

    threading.Thread(target=sample, daemon=True).start()
    with tempfile.TemporaryDirectory() as folder:
        client = NotebookClient(
            notebook,
            timeout=600,
            extra_arguments=["--log-level=ERROR"],
            resources={"metadata": {"path": folder}},
        )
        client.on_cell_execute = lambda **_: cell_starts.append(time.perf_counter())
        start = time.perf_counter()
        try:
            client.execute()
        finally:
            done.set()
    cpu, redraw = map(float, notebook.cells[-1].outputs[-1].text.split())
    return cell_starts[-1] - start, cpu, max(samples) / 1e9, redraw


def main() -> None:
    rows = []
    for lesson in [course.find_lesson(name) for name in sys.argv[1:]] or course.lessons():
        rows.append(measure(lesson))
        print(
            "{:<30}{:6.1f} s  cpu {:5.1f} s  {:5.2f} GB  redraw {:4.2f} s".format(lesson.name, *rows[-1]),
            flush=True,
        )
    seconds, _, gigabytes, redraws = zip(*rows, strict=True)
    print(
        f"{len(rows)} lessons: mean {statistics.mean(seconds):.1f} s, slowest {max(seconds):.1f} s, "
        f"most memory {max(gigabytes):.2f} GB, slowest redraw {max(redraws):.2f} s"
    )


if __name__ == "__main__":
    main()
