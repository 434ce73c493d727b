"""The launcher, with real processes."""

import _thread
import contextlib
import importlib
import os
import re
import subprocess
import sys
import threading
import time

import nbformat
import psutil
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from autograder import grade
from autograder.exercises import find_exercise
from autograder.grading.judge import judge
from autograder.ranks import (
    LaunchError,
    RankError,
    RanksDisagree,
    RanksTimedOut,
    fence,
    launch,
    rank_device,
    stop_ranks,
)
from autograder.ranks.launcher import uses_gpus
from autograder.ranks.supervision import Supervisor
from tests.executing import execute, outputs

pytestmark = pytest.mark.usefixtures("no_ranks_left")
METHODS = ["fork", "spawn"] if sys.platform == "linux" else ["spawn"]


@pytest.fixture(params=METHODS)
def method(request, monkeypatch):
    monkeypatch.setenv("TORCH_PATTERNS_START_METHOD", request.param)
    return request.param


@pytest.fixture
def costly_method(method, full):
    """For tests that end the ranks, since starting spawned ones again takes seconds."""
    if method != METHODS[0] and not full:
        pytest.skip("runs with --full")


def total(value=1.0):
    summed = torch.tensor(value * (dist.get_rank() + 1), device=rank_device())
    dist.all_reduce(summed)
    return summed.item()


def train(steps):
    model = DistributedDataParallel(nn.Linear(3, 2).to(rank_device()))
    for _ in range(steps[dist.get_rank()]):
        model(torch.randn(4, 3, device=rank_device())).square().sum().backward()
    return model.module.weight.grad.tolist()


def survivors(processes, seconds=20):
    def running(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + seconds
    while (alive := list(filter(running, processes))) and time.monotonic() < deadline:
        time.sleep(0.05)
    return alive


def test_results_come_back_by_rank(method):
    assert launch(lambda: (dist.get_rank(), dist.get_world_size(), total(2.0))) == [(0, 2, 6), (1, 2, 6)]


def test_ranks_are_reused_and_start_afresh(method):
    def leave_a_mess():
        found = os.getpid(), torch.is_grad_enabled(), torch.get_default_dtype(), torch.rand(1).item()
        torch.set_grad_enabled(False)
        torch.set_default_dtype(torch.float64)
        torch.manual_seed(0)
        return found

    first, second = launch(leave_a_mess), launch(leave_a_mess)
    assert [found[:3] for found in second] == [(pid, True, torch.float32) for pid, *_ in first]
    assert second[0][3] != second[1][3]


def test_prints_are_labelled(method, capsys):
    def talk():
        print("one", dist.get_rank(), "\ntwo é")
        print("unfinished", end="", file=sys.stderr)

    launch(talk)
    out, err = capsys.readouterr()
    for rank in (0, 1):
        own = [line for line in out.splitlines() if line.startswith(f"[rank {rank}]")]
        assert own == [f"[rank {rank}] one {rank} ", f"[rank {rank}] two é"]
    assert sorted(err.splitlines()) == ["[rank 0] unfinished", "[rank 1] unfinished"]


def test_a_ranks_own_error_is_reported_and_the_ranks_survive(method):
    def fails_on_one():
        if dist.get_rank() == 1:
            raise KeyError("no such layer")
        return total()

    pids = launch(os.getpid)
    with pytest.raises(RankError, match="Rank 1 raised KeyError: 'no such layer'") as caught:
        launch(fails_on_one)
    assert isinstance(caught.value.error, KeyError)
    assert str(caught.value).endswith('in fails_on_one: raise KeyError("no such layer")')
    assert launch(os.getpid) == pids


def catches_the_refusal():
    for _ in range(2 * dist.get_rank()):
        with contextlib.suppress(BaseException):
            dist.barrier()


@pytest.mark.parametrize(
    ("function", "says"),
    [
        (lambda: dist.get_rank() or total(), "Rank 1 returned without calling one"),
        (lambda: total() if dist.get_rank() else dist.barrier(), "Rank 0 called `barrier`"),
        (lambda: dist.all_reduce(torch.ones(2 + dist.get_rank())), "`all_reduce` of 3 float32 values"),
        (lambda: total(1 if dist.get_rank() else 1.0), "of 1 int64 value"),
        (lambda: dist.broadcast(torch.ones(1), src=dist.get_rank()), "with rank 1 as its root"),
        (
            lambda: dist.all_reduce(torch.ones(1), [dist.ReduceOp.SUM, dist.ReduceOp.MAX][dist.get_rank()]),
            "MAX",
        ),
        (lambda: train([2, 3]), r"Rank 1 called `all_reduce` of 8 .*in train: .*backward\(\)"),
        (catches_the_refusal, "Rank 1 called `barrier`"),
        (lambda: fence() if dist.get_rank() else dist.barrier(), "Rank 1 returned without calling one"),
    ],
    ids=["missing", "other", "size", "dtype", "root", "reduction", "uneven-ddp", "caught", "fence"],
)
def test_mismatched_collectives_are_named(method, function, says):
    pids = launch(os.getpid)
    with pytest.raises(RanksDisagree, match=says):
        launch(function, timeout=15)
    assert launch(os.getpid) == pids


def test_subgroups_sends_and_async_collectives_run():
    def talk():
        rank, value = dist.get_rank(), torch.tensor(dist.get_rank() + 1.0)
        pair = dist.new_group([1, 2])
        if rank > 0:
            dist.all_reduce(value, group=pair, async_op=True).wait()
        if rank == 2:
            dist.send(2 * value, dst=0)
        if rank == 0:
            dist.recv(value, src=2)
        return value.item()

    assert launch(talk, ranks=3) == [10, 5, 5]


def test_many_launches_in_a_row_pass_and_leak_nothing(method, full):
    def handles():
        own = psutil.Process()
        return own.num_threads() + len(own.net_connections())

    launch(train, [2, 2])
    before = launch(handles)
    for _ in range(200 if full else 15):
        first, second = launch(train, [2, 2])
        assert first == second
    assert all(now <= then + 2 for now, then in zip(launch(handles), before, strict=True))


def test_ranks_talk_on_loopback_only(method):
    def addresses():
        total()
        connections = psutil.Process().net_connections()
        return {end.ip for each in connections for end in (each.laddr, each.raddr) if end}

    for seen in launch(addresses):
        assert seen and seen <= {"127.0.0.1", "::1"}


def test_large_values_travel_both_ways(method):
    large = torch.arange(1_000_000)
    assert all(torch.equal(result, large + 1) for result in launch(lambda: large + 1))


def test_an_edited_module_is_not_stale(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    for number in (1, 22):
        (tmp_path / "edited.py").write_text(f"def number():\n    return {number}\n", encoding="utf-8")
        module = importlib.reload(importlib.import_module("edited"))
        assert launch(module.number) == [number, number]
    del sys.modules["edited"]


def test_bad_input_is_explained(monkeypatch):
    lock = threading.Lock()
    with pytest.raises(LaunchError, match="cannot be sent to the ranks"):
        launch(lambda: lock)
    with pytest.raises(RankError, match="cannot pickle"):
        launch(lambda: threading.Lock())
    with pytest.raises(TypeError, match="the function itself"):
        launch(None)
    with pytest.raises(ValueError, match="ranks takes"):
        launch(total, ranks=0)
    with pytest.raises(ValueError, match="timeout takes"):
        launch(total, timeout=0)
    with pytest.raises(RuntimeError, match="runs on a rank"):
        rank_device()
    monkeypatch.setenv("TORCH_PATTERNS_START_METHOD", "thread")
    with pytest.raises(ValueError, match="TORCH_PATTERNS_START_METHOD"):
        launch(total)


def test_nccl_needs_a_gpu_for_each_rank(monkeypatch):
    monkeypatch.setattr(dist, "is_nccl_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert [uses_gpus("cuda:0", 2), uses_gpus("cuda", 3), uses_gpus("cpu", 2)] == [True, False, False]


@pytest.mark.cuda
def test_ranks_with_gpus_use_nccl():
    count = min(2, torch.cuda.device_count())
    assert launch(lambda: rank_device().index, ranks=count, device="cuda") == list(range(count))
    gradients = launch(train, [2] * count, ranks=count, device="cuda")
    assert gradients[0] == gradients[-1]


def test_a_dead_rank_is_reported_and_replaced(costly_method):
    with pytest.raises(LaunchError, match="rank 1 ended without a result"):
        launch(lambda: os._exit(3) if dist.get_rank() else total())
    assert launch(total) == [3, 3]


def test_a_timeout_names_the_busy_rank_and_ends_all(costly_method):
    ranks = list(map(psutil.Process, launch(os.getpid)))
    with pytest.raises(RanksTimedOut, match=r"Still running: rank 1\."):
        launch(lambda: time.sleep(600) if dist.get_rank() else total(), timeout=3)
    assert survivors(ranks, seconds=0) == []


def test_an_interrupt_leaves_no_process(costly_method):
    stop_ranks()
    others = set(psutil.Process().children(recursive=True))
    launch(total)
    ours = set(psutil.Process().children(recursive=True)) - others
    threading.Timer(0.5, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        launch(time.sleep, 600)
    assert len(ours) >= 2 and survivors(ours, seconds=0) == []


def test_the_graders_time_limit_ends_the_ranks():
    def never_ends(*arguments):
        while True:
            pass

    ranks = list(map(psutil.Process, launch(os.getpid)))
    verdict = grade("train_on_ranks", never_ends, timeout=1)
    assert (verdict.status, verdict.mistake) == ("timed out", None)
    assert survivors(ranks) == []


@pytest.fixture
def both_located(monkeypatch):
    """Tells whether both ranks have been seen at a line of the answer, so that no test waits on a clock."""
    launches, start = [], Supervisor.start
    monkeypatch.setattr(Supervisor, "start", lambda self: (launches.append(self), start(self)))
    return lambda: bool(launches) and launches[-1].whereabouts().count("(line ") == 2


def spins_on_rank_one(model, loader, criterion):
    while dist.get_rank() == 1:
        time.sleep(0.01)
    dist.barrier()


def both_receive(model, loader, criterion):
    dist.recv(torch.zeros(1), src=1 - dist.get_rank())


@pytest.mark.parametrize(
    ("function", "says"),
    [
        (
            spins_on_rank_one,
            r"Rank 1 was still running \(line .*\)\.\nRank 0 was waiting .* `barrier` \(line",
        ),
        (both_receive, r"Rank 0 was waiting in `recv` for another rank's `send` \(line \d+, in both_receive"),
    ],
)
def test_a_check_that_hangs_names_each_rank_and_its_line(function, says, both_located):
    verdict = judge(
        find_exercise("evaluate_on_ranks"), [function], None, torch.device("cpu"), None, both_located
    )
    assert verdict.status == "timed out"
    assert re.search(says, verdict.note), verdict.note


def test_an_interrupted_check_says_where_the_ranks_were(both_located):
    def interrupt():
        while not both_located():
            time.sleep(0.05)
        _thread.interrupt_main()

    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt) as caught:
        grade("evaluate_on_ranks", both_receive)
    first, *ranks = caught.value._render_traceback_()
    assert first == "KeyboardInterrupt: The check of evaluate_on_ranks was stopped."
    assert len(ranks) == 2 and all("dist.recv(" in line for line in ranks)


UNGUARDED_SCRIPT = """
import time
from autograder.ranks import launch

def work():
    print("working")
    time.sleep(600)

launch(work)
"""


def test_a_script_needs_no_guard_and_killing_it_leaves_no_process(costly_method, tmp_path):
    (tmp_path / "script.py").write_text(UNGUARDED_SCRIPT, encoding="utf-8")
    command, environment = [sys.executable, "-u", "script.py"], {**os.environ, "TMPDIR": str(tmp_path)}
    with subprocess.Popen(
        command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, text=True
    ) as script:
        try:
            lines = sorted(script.stdout.readline() for _ in range(2))
            descendants = psutil.Process(script.pid).children(recursive=True)
        finally:
            script.kill()
    assert lines == ["[rank 0] working\n", "[rank 1] working\n"]
    assert len(descendants) >= 2 and survivors(descendants) == []


KERNEL_CELL = """\
import os
from autograder.ranks import RankError, launch

def divide(by):
    return 1 / by

try:
    launch(divide, 0)
except RankError as error:
    print(error)
print(*launch(os.getpid))
"""


def test_a_kernel_shows_the_cells_line_and_takes_its_ranks_with_it(tmp_path):
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(KERNEL_CELL)])
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3", "language": "python"}
    *error, pids = "".join(output.text for _, output in outputs(execute(notebook, tmp_path))).splitlines()
    assert error == [
        "Rank 0 raised ZeroDivisionError: division by zero",
        "  line 5, in divide: return 1 / by",
    ]
    left = []
    for pid in pids.split():
        with contextlib.suppress(psutil.NoSuchProcess):
            left.append(psutil.Process(int(pid)))
    assert survivors(left) == []
