"""Notebooks as students hand them in, made from lesson 05, which has three exercises of 4 points."""

import copy
import json
import os
import subprocess
import sys

from autograder import course

LESSON = course.find_lesson("05")
NAME = LESSON.notebook.name
FIRST, SECOND, THIRD = (f"{name}-answer" for name in LESSON.exercises)

DIVIDES_BY_THE_COUNT = """
def accumulate_gradients(model, micro_batches, criterion):
    for x, y in micro_batches:
        (criterion(model(x), y) / len(micro_batches)).backward()
"""


def code(source, **more):
    return {
        "cell_type": "code",
        "source": source,
        "metadata": {},
        "outputs": [],
        "execution_count": None,
        **more,
    }


class Work:
    """A learner's notebook, to be changed step by step."""

    def __init__(self, path=LESSON.notebook):
        self.notebook = json.loads(path.read_bytes())

    @classmethod
    def solved(cls, lesson=LESSON, path=None):
        work = cls(path or lesson.notebook)
        for cell in json.loads(lesson.solution.read_bytes())["cells"]:
            if cell["id"].endswith("-answer"):
                work.write(cell["id"], "".join(cell["source"]))
        return work

    @property
    def cells(self):
        return self.notebook["cells"]

    def index(self, cell_id):
        return [cell.get("id") for cell in self.cells].index(cell_id)

    def source(self, cell_id):
        return "".join(self.cells[self.index(cell_id)]["source"])

    def write(self, cell_id, source):
        self.cells[self.index(cell_id)]["source"] = source
        return self

    def add(self, after, *sources):
        at = self.index(after) + 1
        self.cells[at:at] = [
            code(source, id=f"own-{len(self.cells)}-{n}") for n, source in enumerate(sources)
        ]
        return self

    def delete(self, cell_id):
        del self.cells[self.index(cell_id)]
        return self

    def duplicate(self, cell_id):
        self.cells.insert(self.index(cell_id), copy.deepcopy(self.cells[self.index(cell_id)]))
        return self

    def stripped(self):
        self.notebook["metadata"] = {}
        for cell in self.cells:
            cell["metadata"] = {}
            cell.pop("id", None)
        return self

    def as_colab_saves_it(self):
        self.notebook.update(nbformat_minor=0, metadata={"colab": {"provenance": []}, "accelerator": "GPU"})
        for number, cell in enumerate(self.cells):
            cell.pop("id", None)
            cell["metadata"] = {"id": f"x{number}Qz"}
        return self

    def __bytes__(self):
        return json.dumps(self.notebook, indent=1, ensure_ascii=False).encode()


def save(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(bytes(content))
    return path


def command(*arguments, cwd=None, module="autograder", **environment):
    """Run a command as its user would."""
    return subprocess.run(
        [sys.executable, "-m", module, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, "PYTHONUTF8": "1", **environment},
        capture_output=True,
        encoding="utf-8",
        stdin=subprocess.DEVNULL,
    )
