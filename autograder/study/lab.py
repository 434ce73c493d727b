"""Starts JupyterLab on the learner's folder, with its authentication as Jupyter configures it."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

from autograder.study.folder import CONTENTS


def launch(folder: Path, *, browser: bool = True, port: int | None = None) -> int:
    command = [sys.executable, "-m", "jupyterlab", f"--LabApp.default_url=/lab/tree/{CONTENTS}"]
    command.append(f"--ServerApp.root_dir={folder.resolve()}")
    if not browser:
        command.append("--no-browser")
    if port is not None:
        command.append(f"--port={port}")
    if hasattr(os, "geteuid") and os.geteuid() == 0:  # as in a container
        command.append("--allow-root")
    environment = {
        **os.environ,
        "JUPYTER_PREFER_ENV_PATH": "1",  # or a "python3" kernel from elsewhere, without the grader, may win
        "PATH": sysconfig.get_path("scripts") + os.pathsep + os.environ.get("PATH", ""),
    }
    with subprocess.Popen(command, cwd=folder, env=environment) as server:
        while True:
            try:
                return server.wait()
            except KeyboardInterrupt:  # JupyterLab got it too, and asks whether to shut down
                continue
