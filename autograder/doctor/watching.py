"""The doctor for a block of code, as in a notebook or a test."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from autograder.doctor.outlets import Outlet
from autograder.doctor.ownership import claim, claim_project
from autograder.doctor.report import Report, known_ids
from autograder.doctor.updates import Enough
from autograder.doctor.visit import Visit
from autograder.grading.errors import is_learners


@contextmanager
def watch(
    *, steps: int | None = None, ignore: Iterable[str] = (), quiet: bool = False, strict: bool = False
) -> Iterator[Report]:
    """Watch the training in this block, and print the silent mistakes in it.

    `steps` ends the block after that many updates, and `ignore` lists ids to leave out. `quiet` prints
    nothing. `strict` raises AssertionError at the end if there is an error, or if the block made no update.
    The report that is yielded fills when the block ends, also by an exception.

    >>> model = nn.Linear(4, 1)
    >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    >>> with watch(quiet=True) as report:
    ...     for x in torch.randn(20, 8, 4):
    ...         model(x).square().mean().backward()
    ...         optimizer.step()
    >>> [finding.mistake for finding in report.findings]
    ['missing-zero-grad']
    """
    if steps is not None and steps < 1:
        raise ValueError(f"`steps` must be at least 1, not {steps}.")
    report = Report(known_ids(ignore))
    caller = sys._getframe(2).f_code.co_filename  # past `contextmanager`
    if is_learners(caller):
        claim(Path(caller))
    claim_project(Path.cwd())
    outlet = Outlet(lambda text: None if quiet else print(text, end="\n\n", flush=True))
    with Visit(steps, report.ignore, outlet) as visit:
        visit.begin()
        if not quiet:
            visit.report_if_terminated()
        try:
            yield report
        except BaseException as error:
            vars(report).update(vars(visit.end(error)))
            if not isinstance(error, Enough):
                raise
        else:
            vars(report).update(vars(visit.end(None)))
    if strict and not report.ok:
        raise AssertionError(f"The doctor did not pass this training.\n\n{report}")
