"""Drives one server process: hands it jobs, reads their events, and enforces the hard limits."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from autograder.runner.limits import Limits
from autograder.runner.paper import Paper
from autograder.runner.processes import kill_descendants, private_bytes

START_SECONDS = 300
GRACE_SECONDS = 3
PASSED_ON = (
    *("PATH", "LANG", "LC_", "LD_", "DYLD_", "PYTHON", "CONDA_", "USER", "LOGNAME", "OPENBLAS_"),
    *("CUDA", "NVIDIA", "NCCL", "SYSTEM", "WINDIR", "COMSPEC", "PROCESSOR_", "APPDATA"),
    *("TORCH_PATTERNS_TIMEOUT", "TORCH_PATTERNS_SANDBOX"),
)


@dataclass
class Attempt:
    """One run of a job. If it did not finish, `stopped_in` is the step that it was in, and `why` says why."""

    ends: dict[str, dict[str, Any]] = field(default_factory=dict)
    seconds: float = 0.0
    finished: bool = False
    stopped_in: str | None = None
    why: str = ""
    unconfined: str | None = None


def start_mode(device: str) -> str:
    if sys.platform != "linux" or os.environ.get("TORCH_PATTERNS_FORK") == "off":
        return "once"
    return "warm" if device == "cpu" else "cold"


def _font_cache(home: Path) -> str:
    """A copy of matplotlib's list of fonts, which takes seconds to make."""
    folder = home / "matplotlib"
    folder.mkdir(exist_ok=True)
    with suppress(RuntimeError, OSError):
        for pattern in (".cache/matplotlib/fontlist*.json", ".matplotlib/fontlist*.json"):
            for fonts in Path.home().glob(pattern):
                shutil.copy(fonts, folder)
    return str(folder)


def _environment(device: str, home: Path) -> dict[str, str]:
    """Students' code sees few of the instructor's variables, since they may hold secrets."""
    environment = {name: value for name, value in os.environ.items() if name.upper().startswith(PASSED_ON)}
    if device == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = ""
    environment |= dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
    environment |= dict.fromkeys(("TMPDIR", "TEMP", "TMP", "IPYTHONDIR"), str(home))
    environment |= {name: os.environ[name] for name in ("HOME",) if name in os.environ}  # for `pip --user`
    return environment | {
        "MPLCONFIGDIR": _font_cache(home),
        "MPLBACKEND": "agg",
        "PIP_NO_INDEX": "1",
        "PYTHONUTF8": "1",
    }


def _parse(line: bytes) -> dict[str, Any] | None:
    try:
        event = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return event if isinstance(event, dict) and "event" in event else None


class Lane:
    def __init__(self, device: str, papers: Sequence[Paper]) -> None:
        self._device, self._mode = device, start_mode(device)
        setups = [cell.source for paper in papers for cell in paper.preamble if cell.id == "setup"]
        self._preload = json.dumps({"lessons": [paper.lesson.name for paper in papers], "setups": setups})
        self._home = Path(tempfile.mkdtemp(prefix="torch-patterns-"))
        self._server: subprocess.Popen[bytes] | None = None
        self._closed = False

    def _running_server(self) -> subprocess.Popen[bytes]:
        if self._closed:
            raise OSError("Grading was stopped.")
        if self._server is None or self._server.poll() is not None:
            command = [sys.executable, "-P", "-m", "autograder.runner.server", self._mode, self._preload]
            with (self._home / "log").open("wb") as log:
                self._server = subprocess.Popen(
                    command,
                    stdin=subprocess.PIPE,
                    stdout=log,
                    stderr=log,
                    cwd=self._home,
                    env=_environment(self._device, self._home),
                    start_new_session=True,
                )
        return self._server

    def _stop_server(self) -> None:
        if (server := self._server) and server.poll() is None:
            kill_descendants(server.pid)
            server.kill()
            server.wait()
        if server and server.stdin:
            with suppress(OSError):
                server.stdin.close()

    def close(self) -> None:
        self._closed = True
        self._stop_server()
        shutil.rmtree(self._home, ignore_errors=True)

    def run(self, job: dict[str, Any], seconds: float) -> Attempt:
        server, folder = self._running_server(), Path(tempfile.mkdtemp(dir=self._home))
        try:
            (folder / "scratch").mkdir()
            (folder / "events").touch()
            (folder / "job.json").write_text(json.dumps(job), encoding="ascii")
            assert server.stdin is not None
            with suppress(OSError):  # if the server has died, following it says so
                server.stdin.write(json.dumps(str(folder)).encode() + b"\n")
                server.stdin.flush()
            return self._follow(server, folder, Limits(**job["limits"]), seconds)
        finally:
            self._clear(server, folder)

    def _clear(self, server: subprocess.Popen[bytes], folder: Path) -> None:
        """Nothing of this job is left when the next begins."""
        for tries in range(1000):
            if self._mode == "once" or server.poll() is not None or (folder / "exit").exists():
                break
            if tries % 20 == 19:
                kill_descendants(server.pid)
            time.sleep(0.005)
        if not (folder / "exit").exists():
            self._stop_server()
        shutil.rmtree(folder, ignore_errors=True)

    def _follow(
        self, server: subprocess.Popen[bytes], folder: Path, limits: Limits, seconds: float
    ) -> Attempt:
        attempt, ready, pending, step_limit, allowed = Attempt(), None, b"", 0.0, 0.0
        step_began = weighed = launched = time.monotonic()
        with (folder / "events").open("rb") as events:
            while not attempt.why:
                now, ended = time.monotonic(), (folder / "exit").exists() or server.poll() is not None
                *lines, pending = (pending + events.read()).split(b"\n")
                for event in filter(None, map(_parse, filter(None, lines))):
                    if event["event"] == "ready" and ready is None:
                        ready = weighed = now
                        attempt.unconfined, allowed = (
                            event["unconfined"],
                            event["bytes"] + limits.memory_mb * 1e6,
                        )
                    elif event["event"] == "refused" and attempt.stopped_in is None:
                        raise ValueError(event["why"])
                    elif event["event"] == "begin":
                        attempt.stopped_in, step_began, step_limit = event["key"], now, event["limit"]
                    elif event["event"] == "end":
                        attempt.ends[event["key"]] = event
                    elif event["event"] == "done":
                        attempt.finished = True
                        return attempt
                if ready is None:
                    if ended or now - launched > START_SECONDS:
                        log = (self._home / "log").read_text(encoding="utf-8", errors="replace")[-2000:]
                        raise OSError(f"The grading process did not start. {log}".strip())
                elif ended:
                    attempt.why = "It ended the Python process."
                elif now - ready > seconds:
                    attempt.stopped_in = None
                    attempt.why = f"The notebook was stopped at its time limit of {limits.seconds:g} s."
                elif attempt.stopped_in and now - step_began > step_limit + GRACE_SECONDS:
                    attempt.why = f"It was stopped after {step_limit:g} s."
                elif now - weighed > 1:
                    weighed = now
                    if private_bytes(server.pid) > allowed:
                        attempt.why = f"It used more than {limits.memory_mb:g} MB of memory."
                attempt.seconds = now - (ready or now)
                time.sleep(0.015)
        return attempt
