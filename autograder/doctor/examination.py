"""Puts the watchers together, and gathers what they found."""

from typing import Any

from autograder.doctor.clipping import Clipping
from autograder.doctor.epochs import Epochs
from autograder.doctor.gradients import Gradients
from autograder.doctor.graphs import Graphs
from autograder.doctor.losses import Losses
from autograder.doctor.modes import Modes
from autograder.doctor.parameters import Parameters
from autograder.doctor.places import Located
from autograder.doctor.reads import Reads
from autograder.doctor.report import Report
from autograder.doctor.resumes import Resumes
from autograder.doctor.schedules import Schedules
from autograder.doctor.updates import Updates
from autograder.probes.interception import Interceptor


class Examination:
    """Watches from its creation until `conclude`."""

    def __init__(self, steps: int | None = None) -> None:
        self.calls = calls = Interceptor()
        try:
            self._updates = updates = Updates(calls, steps)
            resumes, epochs = Resumes(calls, updates), Epochs(calls, updates)
            self._watchers: list[Any] = [
                Gradients(updates),
                Parameters(updates, resumes),
                Losses(calls, updates),
                Modes(updates.passes, updates),
                Graphs(updates.passes, updates),
                Clipping(calls, updates),
                Schedules(calls, updates, epochs),
                Reads(calls, updates),
                resumes,
                epochs,
            ]
        except BaseException:
            calls.close()
            raise

    def conclude(self, report: Report, finished: bool) -> None:
        self.calls.close()
        found: list[Located] = []
        for watcher in self._watchers:
            self.calls.safely(found.extend, watcher.findings(finished))
        report.updates += self._updates.count
        report.passes += self._updates.passes.count
        report.faults.update(self.calls.faults)
        for finding, place in _causes(found):
            report.add(finding, place)


def _causes(found: list[Located]) -> list[Located]:
    """Leaves out what only follows from another finding."""
    errors = {finding.mistake for finding, _ in found if finding.unless is None}

    def is_effect(mistake: str, evidence: str, certain: bool) -> bool:
        if mistake == "step-without-gradients":  # an optimizer with the wrong parameters gets none
            return "untrained-parameters" in errors and "No backward pass" in evidence
        if mistake == "untrained-parameters":
            return not certain and bool(errors & {mistake, "step-without-gradients"})
        return False

    return [(f, place) for f, place in found if not is_effect(f.mistake, f.evidence, f.unless is None)]
