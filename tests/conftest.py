"""`--full` runs every route on every lesson, and more seeds.

`--lessons 05,06` runs only the tests of those lessons.
"""

import os
import shutil
import signal
import subprocess
import sys

import pytest

from autograder import course

os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(course.ROOT), os.environ.get("PYTHONPATH")]))
os.environ.setdefault("OMP_NUM_THREADS", "1")  # the tests run side by side
os.environ.setdefault("TORCH_PATTERNS_DEVICE", "cpu")  # the CUDA tests name their device
os.environ.setdefault("TORCH_PATTERNS_TIMEOUT", "120")  # a busy machine must not fail a test
if sys.platform == "win32":  # which has no sandbox
    os.environ.setdefault("TORCH_PATTERNS_SANDBOX", "off")

SAMPLE_LESSONS = ("05",)


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="every route on every lesson, and more seeds")
    parser.addoption("--lessons", help="only these lessons, as in 05,06")
    parser.addoption("--seeds", type=int, help="how many hidden seeds to grade each answer on")


def pytest_generate_tests(metafunc):
    """Tests get `lesson` (each), `sample_lesson` (one, or each with --full), `exercise` or `answer`."""
    wanted = metafunc.config.getoption("lessons")
    lessons = [course.find_lesson(name) for name in wanted.split(",")] if wanted else course.lessons()
    if "lesson" in metafunc.fixturenames:
        metafunc.parametrize("lesson", lessons, ids=lambda lesson: lesson.name)
    if "sample_lesson" in metafunc.fixturenames:
        every = metafunc.config.getoption("full")
        sample = [lesson for lesson in lessons if every or lesson.number in SAMPLE_LESSONS]
        metafunc.parametrize("sample_lesson", sample, ids=lambda lesson: lesson.name)
    if "exercise" in metafunc.fixturenames:
        from autograder.exercises import find_exercise

        exercises = [find_exercise(name) for lesson in lessons for name in lesson.exercises]
        metafunc.parametrize("exercise", exercises, ids=lambda exercise: f"{exercise.lesson}-{exercise.name}")
    if "answer" in metafunc.fixturenames:
        from tests.built import stored

        cases = [
            pytest.param(each, id=f"{lesson.name}-{each}") for lesson in lessons for each in stored(lesson)
        ]
        metafunc.parametrize("answer", cases)


@pytest.fixture
def full(request):
    return request.config.getoption("full")


@pytest.fixture
def seeds(request, full):
    """The practice inputs, and some hidden ones."""
    if (count := request.config.getoption("seeds")) is None:
        count = 5 if full else 1
    return [None, *range(1, count + 1)]


def _no_gpu():
    import torch

    return not torch.cuda.is_available()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


def pytest_collection_modifyitems(config, items):
    if config.getoption("lessons"):
        of_a_lesson = {
            "lesson",
            "exercise",
            "answer",
            *(["sample_lesson"] if config.getoption("full") else []),
        }
        config.hook.pytest_deselected(
            items=[item for item in items if of_a_lesson.isdisjoint(item.fixturenames)]
        )
        items[:] = [item for item in items if not of_a_lesson.isdisjoint(item.fixturenames)]
    for item in items:
        if item.get_closest_marker("full") and not config.getoption("full"):
            item.add_marker(pytest.mark.skip(reason="runs with --full"))
    if _no_gpu():
        for item in items:
            if item.get_closest_marker("cuda"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(scope="module")
def no_ranks_left():
    """Otherwise the ranks stay alive, and wait for the next launch."""
    from autograder.ranks import stop_ranks

    yield
    stop_ranks()


@pytest.fixture(scope="session")
def repository(tmp_path_factory):
    """A git repository of the files that an install needs, as they are now, with the tag "pinned"."""
    if not shutil.which("git"):
        pytest.skip("needs git")
    folder = tmp_path_factory.mktemp("repository")
    for name in ("autograder", "notebooks", "solutions", "lessons", "docs"):
        shutil.copytree(course.ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "CHANGELOG.md", "LICENSE"):
        shutil.copy(course.ROOT / name, folder)
    git = [
        "git",
        "-C",
        folder,
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.com",
        "-c",
        "commit.gpgsign=false",
    ]
    for step in (["init", "-q"], ["add", "."], ["commit", "-qm", "All"], ["tag", "pinned"]):
        subprocess.run([*git, *step], check=True)
    return folder


@pytest.fixture(autouse=True, scope="session")
def interruptible():
    """A shell starts a background job with Ctrl-C ignored, and some tests interrupt themselves."""
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)
