"""The process that submissions start from: python -m autograder.runner.server MODE PRELOAD

It reads the path of a job's folder from each line of its input. With MODE "warm" it imports torch once and
forks for each job; with "cold" it forks first, as CUDA needs; with "once" it runs one job itself, as systems
without a safe fork need. Results go to the file `events` in the job's folder, and the end to the file `exit`.
"""

import gc
import json
import os
import select
import signal
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from autograder.runner import sandbox
from autograder.runner.limits import Limits
from autograder.runner.processes import kill_descendants

MB = 1_000_000


def _restrict(limits: Limits, *, gpu: bool) -> None:
    if sys.platform == "win32":
        return
    import resource

    wanted = {resource.RLIMIT_CORE: 0, resource.RLIMIT_FSIZE: int(limits.file_mb * MB)}
    if sys.platform == "linux" and not gpu:  # CUDA reserves far more address space than it uses
        wanted[resource.RLIMIT_AS] = psutil.Process().memory_info().vms + int(limits.memory_mb * MB)
    for kind, limit in wanted.items():
        with suppress(ValueError, OSError):  # the system's own limit is lower
            resource.setrlimit(kind, (limit, limit))


def _run(job: dict[str, Any], events: int, scratch: Path, unconfined: str | None) -> None:
    pid, dumps, write = os.getpid(), json.dumps, os.write

    def report(event: dict[str, Any]) -> None:
        if os.getpid() != pid:  # the notebook forked, and this is the copy
            os._exit(0)
        write(events, f"\n{dumps(event)}\n".encode())

    os.chdir(scratch)
    os.environ |= dict.fromkeys(("HOME", "USERPROFILE", "TMPDIR", "TEMP", "TMP", "PIP_TARGET"), str(scratch))
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(scratch / "inductor")
    tempfile.tempdir = None
    from autograder.runner import worker

    report({"event": "ready", "unconfined": unconfined, "bytes": psutil.Process().memory_info().rss})
    _restrict(Limits(**job["limits"]), gpu=job["device"] != "cpu")
    worker.work(job, report)
    report({"event": "done"})


def _open_job(folder: Path) -> tuple[dict[str, Any], int]:
    job = json.loads((folder / "job.json").read_bytes())
    (folder / "job.json").unlink()  # it holds the seed
    nowhere = os.open(os.devnull, os.O_RDWR)
    for stream in (0, 1, 2):
        os.dup2(nowhere, stream)
    return job, os.open(folder / "events", os.O_WRONLY | os.O_APPEND)


def _shut_in(folder: Path, job: dict[str, Any]) -> None:
    """Returns in a confined child, and never in the caller, which only waits for it."""
    sandbox.enter_namespaces()
    if inner := os.fork():
        os.waitpid(inner, 0)
        os._exit(0)
    sandbox.prctl(sandbox.SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    scratch_mb = 4 * Limits(**job["limits"]).file_mb
    sandbox.confine(folder / "scratch", map(Path, job["hidden"]), scratch_mb, gpu=job["device"] != "cpu")


def _why_unconfined() -> str | None:
    """Try the sandbox once, in a child that does nothing else."""
    if os.environ.get("TORCH_PATTERNS_SANDBOX") == "off":
        return "TORCH_PATTERNS_SANDBOX is off"
    reader, writer = os.pipe()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "scratch").mkdir()
        if not (child := os.fork()):
            try:
                _shut_in(Path(folder), {"limits": {}, "hidden": [], "device": "cpu"})
            except Exception as error:
                os.write(
                    writer, f"this system does not allow the namespaces that it needs ({error})".encode()
                )
            os._exit(0)
        os.close(writer)
        os.waitpid(child, 0)
    with os.fdopen(reader, encoding="utf-8") as why:
        return why.read() or None


def _fork_for(folder: Path, unconfined: str | None) -> None:
    if not (child := os.fork()):
        try:
            os.setsid()
            job, events = _open_job(folder)
            if not unconfined:
                _shut_in(folder, job)
            _run(job, events, folder / "scratch" if unconfined else Path(sandbox.SCRATCH), unconfined)
        finally:
            os._exit(0)
    while not os.waitpid(child, os.WNOHANG)[0]:
        if select.select([sys.stdin], [], [], 0.005)[0]:  # no job is sent meanwhile, so the parent has gone
            kill_descendants(os.getpid())
            os._exit(1)
    with suppress(ChildProcessError):
        while True:  # orphans come to this process, even after setsid
            if not os.waitpid(-1, os.WNOHANG)[0]:
                kill_descendants(os.getpid())


def _end_with(parent: psutil.Process) -> None:
    parent.wait()
    kill_descendants(os.getpid())
    os._exit(1)


def main(mode: str, preload: str) -> None:
    if mode == "once":
        threading.Thread(target=_end_with, args=[psutil.Process(os.getppid())], daemon=True).start()
        if line := sys.stdin.readline():
            folder = Path(json.loads(line))
            _run(*_open_job(folder), folder / "scratch", "the sandbox needs Linux, and fork")
        kill_descendants(os.getpid())
        os._exit(0)
    sandbox.prctl(sandbox.SET_CHILD_SUBREAPER, 1)
    unconfined = _why_unconfined()
    if mode == "warm":
        gc.disable()  # imports make no garbage worth looking for
        from autograder.runner import worker

        worker.preload(**json.loads(preload))
        gc.freeze()  # so that the forks share these pages, and never scan them
        gc.enable()
    for line in sys.stdin:
        folder = Path(json.loads(line))
        _fork_for(folder, unconfined)
        (folder / "exit").touch()
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
