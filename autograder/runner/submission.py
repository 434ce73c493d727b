"""Grades one notebook in a lane, and turns what came back into marks."""

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from autograder import course, notebook_file
from autograder.grading.points import points_for
from autograder.grading.verdict import Result, Status, Verdict
from autograder.runner.lane import Lane
from autograder.runner.limits import Limits
from autograder.runner.paper import Paper, TestCell, standard_paper
from autograder.runner.plan import Step, modules_beside, plan, recognise
from autograder.runner.reports import Mark, Report, verdict_from

Ends = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Settings:
    seed: int
    device: str = "cpu"
    limits: Limits = field(default_factory=Limits)
    hidden: tuple[Path, ...] = ()
    """Folders to hide even if they lie inside the Python environment."""


def _run_steps(lane: Lane, job: dict[str, Any], steps: list[Step], report: Report) -> Ends:
    """Each step's outcome. A step that kills or hangs its process is left out, and the rest run again."""
    ends: Ends = {}
    remaining = job["limits"]["seconds"]
    while any(step.kind != "cell" for step in steps):
        attempt = lane.run({**job, "steps": [asdict(step) for step in steps]}, remaining)
        ends, remaining, report.unconfined = (
            attempt.ends | ends,
            remaining - attempt.seconds,
            attempt.unconfined,
        )
        if attempt.finished:
            break
        if attempt.stopped_in not in [step.key for step in steps]:
            report.problems.append(attempt.why)
            break
        ends[str(attempt.stopped_in)] = {"error": attempt.why}
        steps = [s for s in steps if s.key != attempt.stopped_in and (s.kind == "cell" or s.key not in ends)]
    return ends


def _exercise_verdict(step: Step, ends: Ends) -> Verdict:
    end = ends[step.key]
    if "verdict" not in end:
        status: Status = "timed out" if "stopped after" in end["error"] else "failed"
        return Verdict(step.key, status, 0.0, (Result("the check runs to its end", "failed", end["error"]),))
    verdict = verdict_from(end["verdict"])
    broken = [key for key in step.defined_in if _trouble_in(ends.get(key, {}))]
    if broken and verdict.status == "not attempted":
        result = Result("the answer's cell runs", "failed", f"In {broken[-1]}: {ends[broken[-1]]['error']}")
        return Verdict(step.key, "failed", 0.0, (result,))
    return verdict


def _trouble_in(end: dict[str, Any]) -> bool:
    return bool(end.get("error")) and not end["error"].startswith("NotImplementedError")


def _mark(test: TestCell, steps: dict[str, Step], ends: Ends) -> Mark:
    verdict = (
        _exercise_verdict(steps[test.exercise], ends) if test.exercise else Verdict(test.id, "passed", 1.0)
    )
    if test.code and verdict.score > 0:
        end = ends[f"test {test.id}"]
        share = 0.0 if end["error"] else 1.0
        if not end["error"] and end.get("value") is not None and test.points > 0:  # nbgrader's partial credit
            share = min(end["value"] / test.points, 1.0) if end["value"] > 0 else 0.0
        # Only the error's type is told, since its message may quote the hidden test.
        evidence = f"It ended with: {end['error'].partition(':')[0]}" if end["error"] else ""
        added = Result("the instructor's own test passes", "ok" if share == 1 else "failed", evidence)
        status = "failed" if share < 1 and verdict.passed else verdict.status
        verdict = replace(
            verdict, status=status, score=verdict.score * share, results=(*verdict.results, added)
        )
    return Mark(test.id, points_for(verdict.score, test.points), test.points, verdict)


def grade_notebook(lane: Lane, path: Path, settings: Settings, paper: Paper | None = None) -> Report:
    """Without `paper`, the notebook is graded as the lesson that it is recognised to be."""
    report = Report(str(path), settings.device)
    try:
        notebook = notebook_file.load(path)
        paper = paper or standard_paper(recognise(notebook).name)
    except notebook_file.Unreadable as error:
        report.problems.append(str(error))
        return report
    report.lesson, report.max_score = paper.lesson.name, paper.max_score
    steps = plan(notebook, paper)
    job = {
        "seed": settings.seed,
        "device": settings.device,
        "limits": asdict(settings.limits),
        "hidden": [str(folder.resolve()) for folder in (*settings.hidden, course.SOLUTIONS)],
        "modules": modules_beside(path, steps),
    }
    try:
        ends = _run_steps(lane, job, steps, report)
        for key, end in ((step.key, ends.get(step.key, {})) for step in steps if step.kind == "cell"):
            if _trouble_in(end):
                report.problems.append(f"In {key}: {end['error']}")
            if end.get("printed"):
                report.printed[key] = end["printed"]
        if all(step.key in ends for step in steps if step.kind != "cell"):
            by_key = {step.key: step for step in steps}
            report.marks, report.graded = [_mark(test, by_key, ends) for test in paper.tests], True
    except (KeyError, TypeError, AttributeError):  # one notebook must not stop the batch
        report.problems.append("The notebook interfered with the grader, and its results cannot be read.")
    return report
