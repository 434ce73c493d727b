"""Runs inside a submission's own process: executes its cells, grades its answers, and reports each result."""

import io
import os
import re
import sys
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import asdict
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

import autograder
from autograder import course
from autograder.exercises import find_exercise
from autograder.grading import errors
from autograder.grading.devices import usable_device
from autograder.grading.isolation import Printed
from autograder.grading.judge import judge, time_limit, warm_up
from autograder.grading.verdict import Verdict
from autograder.grading.watchdog import TimeUp, run_within
from autograder.runner.limits import Limits
from autograder.runner.plan import Step

Report = Callable[[dict[str, Any]], None]
INSTALLER = re.compile(
    r"\b(pip3?|uv|conda|mamba|micromamba|apt(-get)?)\b.*\b(install|uninstall|remove|add)\b"
)


def _ignore(*_: Any, **__: Any) -> None:
    pass


class GradingShell(InteractiveShell):
    """IPython, so that magics work; but it installs nothing, and draws nothing."""

    enable_gui = showtraceback = showsyntaxerror = showindentationerror = _ignore

    def system(self, cmd: str) -> None:  # type: ignore[override]
        if not INSTALLER.search(cmd):
            self.system_piped(cmd)


@cache
def _shell() -> Any:
    shell: Any = GradingShell.instance(config=Config({"HistoryManager": {"enabled": False}}))
    shell.display_formatter.format = lambda *_, **__: ({}, {})
    for magic in ("pip", "conda", "mamba", "micromamba", "uv", "matplotlib"):
        shell.register_magic_function(_ignore, magic_name=magic)
    for name in ("check", "hint", "solution", "status", "hidden_test"):
        setattr(autograder, name, _ignore)
    return shell


def preload(lessons: list[str], setups: list[str]) -> None:
    """Do once, before the forks, what each submission would otherwise pay for."""
    torch.set_num_threads(1)  # a fork does not survive a pool of threads
    warm_up(torch.device("cpu"))
    for name in lessons:
        for exercise in course.find_lesson(name).exercises:
            find_exercise(exercise)
    shell = _shell()
    blank = dict(shell.user_ns)
    for code in setups:
        shell.run_cell(code)
    shell.user_ns.clear()
    shell.user_ns.update(blank)


class Session:
    def __init__(self, job: dict[str, Any], report: Report) -> None:
        self.shell, self.report, self.seed = _shell(), report, job["seed"]
        self.device, self.limits = usable_device(job["device"]), Limits(**job["limits"])
        self.steps = [Step(**step) for step in job["steps"]]
        self.time_limits = {
            step.key: time_limit(find_exercise(step.key), None)
            for step in self.steps
            if step.kind == "exercise"
        }
        self.after: dict[str, dict[str, Any]] = {}
        """The global names as they stood after each cell that binds an answer."""

    def run(self) -> None:
        homes = {key for step in self.steps for key in step.defined_in}
        for step in self.steps:
            limit = self.time_limits.get(step.key, self.limits.cell_seconds)
            self.report({"event": "begin", "key": step.key, "limit": limit})
            if step.kind == "exercise":
                self.report({"event": "end", "key": step.key, "verdict": asdict(self.grade(step, limit))})
            else:
                self.report({"event": "end", "key": step.key, **self.execute(step, limit)})
            if step.key in homes:
                self.after[step.key] = dict(self.shell.user_ns)

    def execute(self, step: Step, limit: float) -> dict[str, Any]:
        printed = Printed(int(1000 * self.limits.output_kb))
        if step.kind == "test":
            torch.set_grad_enabled(True)
        try:
            with redirect_stdout(printed), redirect_stderr(printed):  # type: ignore[type-var]
                result = run_within(limit, partial(self.shell.run_cell, step.code))
        except TimeUp:
            return {"error": f"It was stopped after {limit:g} s.", "printed": printed.text}
        error = result.error_before_exec or result.error_in_exec
        value = _points_in(result.result) if step.kind == "test" else None
        return {"error": error and errors.summarise(error), "printed": printed.text, "value": value}

    def grade(self, step: Step, limit: float) -> Verdict:
        """Grade the last real attempt. A blank copy, or a name reused further down, must not hide it."""
        final, verdict = self.shell.user_ns, None
        earlier = [self.after[key] for key in reversed(step.defined_in) if key in self.after]
        for names in (final, *earlier):
            answers = [names.get(name) for name in step.names]
            if all(map(callable, answers)):
                verdict = judge(find_exercise(step.key), answers, self.seed, self.device, limit)
                if verdict.status != "not attempted":
                    return self._despite_reused_names(step, answers, verdict, earlier, limit)
        if verdict is not None:
            return verdict
        missing = " and ".join(f"`{name}`" for name in step.names if not callable(final.get(name)))
        return Verdict(step.key, "not attempted", 0.0, note=f"The notebook does not define {missing}.")

    def _despite_reused_names(
        self, step: Step, answers: list[Any], verdict: Verdict, earlier: list[dict[str, Any]], limit: float
    ) -> Verdict:
        """Try a failed answer again with the helpers that it had when it was written."""
        final = self.shell.user_ns
        then: dict[str, Any] = next(
            (names for names in reversed(earlier) if names.get(step.names[0]) is answers[0]), {}
        )
        reused = {
            name: then[name] for name in step.uses if name in then and then[name] is not final.get(name)
        }
        if verdict.status != "failed" or not reused:
            return verdict
        now = {name: final[name] for name in reused if name in final}
        final.update(reused)
        second = judge(find_exercise(step.key), answers, self.seed, self.device, limit)
        final.update(now)
        return max(verdict, second, key=lambda each: each.score)


def _points_in(last_value: Any) -> float | None:
    """A test cell's last value as partial credit. `False` and `tensor(0.)` are none, not full marks."""
    if hasattr(last_value, "item") and getattr(last_value, "shape", None) == ():
        last_value = last_value.item()
    return float(last_value) if isinstance(last_value, int | float) and last_value is not True else None


def work(job: dict[str, Any], report: Report) -> None:
    for name, text in job["modules"].items():
        Path(name).write_text(text, encoding="utf-8")
    sys.path.append(str(Path.cwd()))
    sys.stdin = io.StringIO()  # a prompt fails at once, instead of waiting
    os.environ["TORCH_PATTERNS_DEVICE"] = job["device"]
    try:
        session = Session(job, report)
    except ValueError as error:
        report({"event": "refused", "why": str(error)})
        return
    warm_up(session.device)
    session.run()
