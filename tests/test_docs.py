"""The code and the links in the docs."""

import re

import pytest
import torch

from autograder import course, grade
from autograder.exercises import all_exercises
from autograder.grading.judge import judge
from tests.corpus import loader, net, with_sgd

DOCS = course.ROOT / "docs"


def code_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def patterns():
    names = {"__name__": "__main__"}
    exec(compile("\n".join(code_of(DOCS / "patterns.md")), "<patterns>", "exec"), names)
    return names


def test_every_pattern_passes_its_exercise(seeds):
    names, graded = patterns(), set()
    for exercise in all_exercises().values():
        if set(exercise.answer_names) <= names.keys():
            graded.update(exercise.answer_names)
            for seed in seeds:
                verdict = grade(exercise.name, *map(names.get, exercise.answer_names), seed=seed)
                assert verdict.passed, str(verdict)
    assert graded == set(re.findall(r"^def (\w+)", "".join(code_of(DOCS / "patterns.md")), re.MULTILINE))


def test_training_pattern_returns_the_mean_per_sample():
    """Its exercise does not ask for a result."""
    (model, optimizer), batches, criterion = with_sgd(net()), loader(50), torch.nn.CrossEntropyLoss()
    still = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 0.0)
    train = patterns()["train_full_epoch"]
    mean = train(model, batches, criterion, optimizer, still, torch.device("cpu"), 1.0)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        x, y = batches.dataset.tensors
        assert mean == pytest.approx(criterion(model(x), y).item(), rel=1e-3)


def test_guides_examples_work():
    names = {}
    for code in code_of(DOCS / "writing-a-lesson.md"):
        if not code.startswith(" "):  # a part of a function
            exec(code, names)
    (exercise,), (mistake,) = names["EXERCISES"], names["MISTAKES"]

    def verdict(answer):
        return judge(exercise, [answer], None, torch.device("cpu"), None)

    assert verdict(lambda old, new, decay: decay * old + (1 - decay) * new).passed
    assert verdict(lambda old, new, decay: decay * new + (1 - decay) * old).mistake == mistake.id
    assert names["curves"]([2.0, 1.0], [2.0, 1.5]).png.startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "page", [course.ROOT / "README.md", *sorted(DOCS.glob("*.md"))], ids=lambda p: p.name
)
def test_links_lead_somewhere(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        if not target.exists():
            broken.append(path)
        elif anchor:
            headings = re.findall(r"^#+ (.+)", target.read_text(encoding="utf-8"), re.MULTILINE)
            if anchor not in {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}:
                broken.append(f"{path}#{anchor}")
    assert broken == []
