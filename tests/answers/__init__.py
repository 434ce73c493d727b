"""Right and wrong answers, one module per lesson. They are model-written and model-labelled.

    @wrong("train_step", "missing-zero-grad", says="still held")
    def never_clears(model, x, y, criterion, optimizer): ...

For an exercise with several functions, call the decorator: `right("checkpoint")(save, load)`.
A mutant of the solution that passes is listed by its label, with the reason:

    equivalent("train_step", "Clearing does not depend on the mode.", "swap `model.train()` and ...")
"""

import json
import pkgutil
import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from importlib import import_module

from autograder import course
from autograder.mistakes import catalogue


@dataclass(frozen=True)
class Answer:
    lesson: str
    exercise: str
    functions: tuple
    passes: bool
    mistake: str | None = None
    says: str = ""

    def __str__(self):
        return f"{self.lesson}-{self.exercise}-{'+'.join(f.__name__ for f in self.functions)}"


@dataclass(frozen=True)
class Excuse:
    reason: str
    right: bool


_STORED = []
_EXCUSES = defaultdict(dict)


def _store(exercise, **expected):
    def store(*functions):
        lessons = [lesson.name for lesson in course.lessons() if exercise in lesson.exercises]
        assert lessons, f"No built lesson has the exercise {exercise}. Run `torch-patterns build`."
        _STORED.append(Answer(lessons[0], exercise, functions, **expected))
        return functions[0]

    return store


def right(exercise):
    return _store(exercise, passes=True)


def wrong(exercise, mistake, says=""):
    """`mistake` is None where no known cause fits. `says` must stand in the verdict's text."""
    return _store(exercise, passes=False, mistake=mistake, says=says)


def equivalent(exercise, reason, *labels):
    """These mutants meet every demand of the task."""
    _EXCUSES[exercise].update(dict.fromkeys(labels, Excuse(reason, right=True)))


def unseen(exercise, reason, *labels):
    """These mutants are wrong, in a way that no check on a CPU can see. The scorecard counts them."""
    _EXCUSES[exercise].update(dict.fromkeys(labels, Excuse(reason, right=False)))


def excuses(exercise):
    stored()
    return _EXCUSES[exercise]


@cache
def stored():
    for module in pkgutil.iter_modules(__path__):
        import_module(f"{__name__}.{module.name}")
    return tuple(_STORED)


def misjudged(answer, verdict):
    """How this verdict differs from the one that is stored for the answer, or None."""
    if verdict.status != ("passed" if answer.passes else "failed") or (verdict.score == 1) != answer.passes:
        return f"it {verdict.status}, with a score of {verdict.score}"
    if verdict.mistake != answer.mistake:
        return f"the cause is {verdict.mistake}, not {answer.mistake}"
    if answer.says not in " ".join(str(verdict).split()):
        return f"the verdict does not say {answer.says!r}"
    unknown = {result.mistake for result in verdict.results} - {None, *catalogue()}
    return f"the catalogue lacks {unknown}" if unknown else None


def cells(path):
    return {cell["id"]: "".join(cell["source"]) for cell in json.loads(path.read_bytes())["cells"]}


@cache
def namespace(path, *, unblocked=False):
    """What a built notebook's setup, given and answer cells define.

    `unblocked` takes out the starters' `raise`, which leaves the code to repair as it was given.
    """
    names = {"__name__": "__main__"}
    for cell_id, code in cells(path).items():
        if cell_id == "setup" or cell_id.endswith(("-given", "-answer")):
            if unblocked:
                code = re.sub(r"raise NotImplementedError\(\)", "pass", code)
            exec(compile(code, f"<{cell_id}>", "exec"), names)
    return names


def from_notebook(exercise, folder, **options):
    names = namespace(folder / f"{exercise.lesson}.ipynb", **options)
    return [names[name] for name in exercise.answer_names]
