"""On Linux, shuts a process in: no network, and no files but the installed software and a scratch folder.

It uses unprivileged namespaces. Where the system forbids those, these functions raise OSError.
"""

import ctypes
import os
import site
import socket
import struct
import sys
from collections.abc import Iterable
from pathlib import Path

from autograder import course

NEW_USER, NEW_MOUNTS, NEW_NETWORK, NEW_PIDS, NEW_IPC = 0x10000000, 0x20000, 0x40000000, 0x20000000, 0x8000000
BIND, RECURSIVE, PRIVATE = 0x1000, 0x4000, 0x40000
SET_PARENT_DEATH_SIGNAL, SET_CHILD_SUBREAPER, SET_NO_NEW_PRIVILEGES = 1, 36, 38
MOUNT_SETATTR = 442  # the same system call number on x86 and Arm
SET_INTERFACE_FLAGS, UP_AND_RUNNING = 0x8914, 0x41
CAPABILITY_VERSION = 0x20080522
INNER_ID = 1000
SCRATCH = "/scratch"
SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc", "/sys", "/nix/store")
DEVICES = ("null", "zero", "random", "urandom")


def _call(name: str, *arguments: object) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments) != 0:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")


def prctl(option: int, value: int) -> None:
    _call("prctl", option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def _mount(source: Path | str, target: Path | str, kind: str = "", flags: int = 0, options: str = "") -> None:
    _call(
        "mount",
        os.fsencode(source),
        os.fsencode(target),
        kind.encode(),
        ctypes.c_ulong(flags),
        options.encode(),
    )


def _set_writable(folder: Path, writable: bool) -> None:
    """Read-only applies to the mounts below the folder too, and writable to the folder alone."""
    attributes = struct.pack("4Q", not writable, writable, 0, 0)
    here, recursively = -100, 0 if writable else 0x8000
    _call(
        "syscall",
        ctypes.c_long(MOUNT_SETATTR),
        here,
        os.fsencode(folder),
        recursively,
        attributes,
        ctypes.c_size_t(32),
    )


def enter_namespaces() -> None:
    """After this, the next child is the first process of a world of its own, which ends with it."""
    user, group = os.geteuid(), os.getegid()
    _call("unshare", NEW_USER | NEW_MOUNTS | NEW_NETWORK | NEW_PIDS | NEW_IPC)
    for name, text in (
        ("setgroups", "deny"),
        ("uid_map", f"{INNER_ID} {user} 1"),
        ("gid_map", f"{INNER_ID} {group} 1"),
    ):
        Path("/proc/self", name).write_bytes(text.encode())


def _software() -> list[Path]:
    """What Python needs to go on importing. A checkout shows only its package and the learners' notebooks."""
    libraries = [entry for entry in sys.path if Path(entry).name in ("site-packages", "dist-packages")]
    folders = [*map(Path, (*SYSTEM, sys.prefix, sys.base_prefix, *site.getsitepackages(), *libraries))]
    paths = {each.absolute() for each in (*folders, Path(course.__file__).parent, course.NOTEBOOKS)}
    paths = {each for path in paths for each in (path, path.resolve()) if each.is_dir() and each != Path("/")}
    return sorted(path for path in paths if not paths.intersection(path.parents))


def confine(root: Path, hidden: Iterable[Path], scratch_mb: float, *, gpu: bool) -> None:
    """Build a new file system on the empty folder `root`, move into it, and give up all privileges."""
    import fcntl

    def inside(path: Path | str) -> Path:
        return root / Path(path).relative_to("/")

    software, writable = _software(), (SCRATCH, "/tmp", "/dev/shm")
    _mount("", "/", flags=RECURSIVE | PRIVATE)
    _mount("tmpfs", root, "tmpfs")
    for name in writable:
        inside(name).mkdir(parents=True)
        _mount("tmpfs", inside(name), "tmpfs", options=f"size={int(scratch_mb) + 1}m")
    nodes = [Path("/dev", name) for name in DEVICES] + (sorted(Path("/dev").glob("nvidia*")) if gpu else [])
    for path in (*software, *nodes):
        inside(path).mkdir(parents=True, exist_ok=True) if path.is_dir() else inside(path).touch()
        _mount(path, inside(path), flags=BIND | RECURSIVE)
    for secret in hidden:
        if inside(secret).is_dir() and not any(folder.is_relative_to(secret) for folder in software):
            _mount("tmpfs", inside(secret), "tmpfs")
    inside("/dev/fd").symlink_to("/proc/self/fd")
    inside("/proc").mkdir()
    _mount("proc", inside("/proc"), "proc")
    _set_writable(root, False)
    for name in writable:
        _set_writable(inside(name), True)
    with socket.socket() as control:  # the distributed lessons need the loopback interface
        fcntl.ioctl(control, SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", UP_AND_RUNNING))
    os.chroot(root)  # without privileges, a process can neither leave it nor make a namespace that could
    os.chdir(SCRATCH)
    prctl(SET_NO_NEW_PRIVILEGES, 1)
    _call("capset", struct.pack("Ii", CAPABILITY_VERSION, 0), bytes(24))
