"""The CUDA paths on the simulated device: a sample as a T4, or with --full everything on both cards."""

import subprocess
import sys

import pytest

from autograder import course
from tests.runner import grade_all, scores
from tests.simulated_cuda import CARDS, environment, obstacle
from tests.submissions import Work

pytestmark = pytest.mark.skipif(obstacle() is not None, reason=str(obstacle()))

BY_LESSON = ("tests/lessons/test_answers.py", "tests/lessons/test_demos_on_cuda.py")
GENERAL = (
    "tests/probes/test_placement.py",
    "tests/probes/test_second_device.py",
    "tests/probes/test_sync_probe.py",
    "tests/grading/test_on_cuda.py",
    "tests/doctor/test_on_cuda.py",
    "tests/publish/lines/test_precision.py",
)
SAMPLE_LESSON = "13"


def expect_to_pass(card, files, *options):
    """Each file must run some test, since `--lessons` and `-m` deselect without a word."""
    command = [sys.executable, "-m", "pytest", "-q", "-rfEps", "-p", "no:cacheprovider", "-m", "cuda"]
    command += ["--show-capture=no", *options, *files]
    done = subprocess.run(command, cwd=course.ROOT, env=environment(card), capture_output=True, text=True)
    lines = (done.stdout + done.stderr).splitlines()
    report = "\n".join(line for line in lines if not line.startswith("PASSED"))[-8000:]
    assert done.returncode == 0 and "SKIPPED" not in done.stdout, report
    assert [file for file in files if f"PASSED {file}::" not in done.stdout] == [], report


@pytest.fixture(params=CARDS)
def card(request, full):
    if request.param != "T4" and not full:
        pytest.skip("runs with --full")
    return request.param


@pytest.mark.parametrize("file", BY_LESSON)
def test_answers_demos_and_claims(card, file, full):
    expect_to_pass(card, [file], "--seeds", "0", *([] if full else ["--lessons", SAMPLE_LESSON]))


def test_rules_engine_and_doctor(card):
    expect_to_pass(card, GENERAL)


def test_grade_command(card, full, tmp_path):
    lessons = course.lessons() if full else [course.find_lesson(SAMPLE_LESSON)]
    notebooks = {each.name: Work.solved(each) for each in lessons}
    results, done = grade_all(tmp_path, notebooks, "--device", "cuda", "--jobs", "1", **environment(card))
    assert scores(results) == {each.name: sum(each.exercises.values()) for each in lessons}, done.stdout
    assert {(result["device"], *result["problems"]) for result in results.values()} == {("cuda",)}
