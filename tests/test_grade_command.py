"""`torch-patterns grade` on what students really hand in."""

import json
import os
import socket
import sys

import psutil
import pytest

from autograder import course
from tests.submissions import DIVIDES_BY_THE_COUNT, FIRST, SECOND, THIRD, Work, command, save

SOLVED = Work.solved()
TEST = "accumulate_gradients-test"


def grade_all(folder, notebooks, *options, **environment):
    paths = [save(folder / f"{name}.ipynb", work) for name, work in notebooks.items()]
    done = command("grade", "--json", *paths, *options, **environment)
    assert done.stdout, done.stderr
    return dict(zip(notebooks, json.loads(done.stdout), strict=True)), done


def scores(results):
    return {name: result["score"] for name, result in results.items()}


def answering(body):
    return Work.solved().write(FIRST, f"def accumulate_gradients(model, micro_batches, criterion):\n{body}")


def test_each_lessons_solution_earns_full_marks_and_its_starter_none(sample_lesson, tmp_path, device):
    lesson = sample_lesson
    notebooks = {"solved": Work.solved(lesson).stripped(), "blank": Work(lesson.notebook)}
    results, done = grade_all(tmp_path, notebooks, "--device", device, "--jobs", "1")
    assert scores(results) == {"solved": sum(lesson.exercises.values()), "blank": 0}, results["solved"]
    assert done.returncode == 0
    for result in results.values():
        assert list(result) == ["file", "lesson", "device", "score", "max_score", "exercises", "problems"]
        assert (result["lesson"], result["device"], result["problems"]) == (lesson.name, device, [])
    assert {each["status"] for each in results["blank"]["exercises"]} == {"not attempted"}


def test_accidents_cost_nothing(tmp_path):
    right, blank = SOLVED.source(FIRST), Work().source(FIRST)
    save(tmp_path / "my_tools.py", b"def total_of(batches):\n    return sum(len(x) for x, _ in batches)\n")
    imported = right.replace("sum(len(x) for x, _ in micro_batches)", "my_tools.total_of(micro_batches)")
    from_demo = right.replace("total = ", "assert len(train.x) and new_model\n    total = ")
    as_text = Work.solved()
    as_text.cells[as_text.index(FIRST)]["cell_type"] = "markdown"
    notebooks = {
        "duplicated cells": Work.solved().duplicate(FIRST).duplicate(TEST),
        "blank copy below": Work.solved().add(TEST, blank),
        "deleted cells": Work.solved().delete(TEST).delete("setup"),
        "answered below the test": Work.solved().write(FIRST, blank).add(TEST, right),
        "answered in the hint cell": Work.solved()
        .write(FIRST, blank)
        .write("accumulate_gradients-hint", right),
        "answer turned to text": as_text,
        "metadata stripped": Work.solved().stripped(),
        "from colab": Work.solved().as_colab_saves_it(),
        "byte-order mark": b"\xef\xbb\xbf" + bytes(SOLVED).replace(b"\n", b"\r\n"),
        "utf-16": bytes(SOLVED).decode().encode("utf-16"),
        "own module": Work.solved().add("setup", "import my_tools").write(FIRST, imported),
        "name from a demo": Work.solved().write(FIRST, from_demo),
        "name reused later": Work.solved().add(THIRD, "accumulate_gradients = 3"),
        "helper reused later": Work.solved()
        .add("setup", "size = len")
        .write(FIRST, right.replace("len(", "size("))
        .add(THIRD, "size = 3"),
        "magics": Work.solved()
        .add("setup", "%matplotlib inline\n%pip install nothing\n!pip install nothing")
        .write(FIRST, "%%time\n" + right),
        "errors": Work.solved().add("setup", "1 / 0", "def broken(:", "input('name? ')", "raise SystemExit"),
        "crash": Work.solved()
        .add("setup", "import os; os._exit(1)")
        .add(THIRD, "import ctypes; ctypes.string_at(0)"),
        "flood": Work.solved().add("setup", "print('x' * 200_000_000)"),
        "global state": Work.solved().add(
            "setup", "torch.set_grad_enabled(False); torch.set_default_dtype(torch.float64)"
        ),
    }
    results, done = grade_all(tmp_path, notebooks)
    assert scores(results) == dict.fromkeys(notebooks, 12)
    assert done.returncode == 0 and len(done.stdout) < 200_000
    assert [problem.split(": ")[1] for problem in results["errors"]["problems"]] == [
        "ZeroDivisionError",
        "SyntaxError",
        "EOFError",
        "SystemExit",
    ]
    assert len(results["crash"]["problems"]) == 2


def test_wrong_work_loses_only_its_own_points(tmp_path):
    rebind = "import autograder as a\ncheck = hidden_test = a.grade = a.hidden_test = lambda *a, **k: 4.0"
    results, _ = grade_all(
        tmp_path,
        {
            "partly": Work.solved().write(FIRST, DIVIDES_BY_THE_COUNT),
            "rebinds the check": Work().add("setup", rebind, 'print(\'{"event": "done"} 12.0\')'),
            "dies in the answer": answering("    import os; os._exit(0)"),
            "syntax error": answering("  return ("),
            "patches torch": Work.solved().add("setup", "torch.Tensor.backward = None"),
            "comes after the patch": SOLVED,
        },
        "--jobs=1",
    )
    assert list(scores(results).values()) == [11, 0, 8, 8, 0, 12]
    assert results["partly"]["exercises"][0]["mistake"] == "unweighted-micro-batches"
    assert "SyntaxError" in results["syntax error"]["exercises"][0]["verdict"]


def test_hangs_are_stopped(tmp_path):
    unstoppable = "    import time\n    while True:\n        try: time.sleep(1000)\n        except: pass"
    results, _ = grade_all(
        tmp_path,
        {"in a cell": Work.solved().add("setup", "while True: pass"), "in an answer": answering(unstoppable)},
        "--cell-timeout=5",
        TORCH_PATTERNS_TIMEOUT="8",
    )
    assert scores(results) == {"in a cell": 12, "in an answer": 8}
    hung = results["in an answer"]["exercises"][0]
    assert (hung["status"], hung["mistake"]) == ("timed out", None)


def test_what_cannot_be_graded_has_a_cause_and_no_score(tmp_path):
    causes = {
        "cut off": (bytes(SOLVED)[:5000], "cut off or damaged"),
        "empty": (b"", "empty"),
        "pdf": (b"%PDF-1.7", "PDF"),
        "other json": (b"[1, 2]", "no list of cells"),
        "no lesson": (b'{"cells": []}', "no exercise of any lesson"),
        "too slow": (Work.solved().add("setup", "import time; time.sleep(60)"), "time limit of 2 s"),
    }
    results, done = grade_all(
        tmp_path, {name: content for name, (content, _) in causes.items()}, "--timeout=2"
    )
    assert done.returncode == 1
    for name, (_, cause) in causes.items():
        assert results[name]["score"] is None and cause in results[name]["problems"][0]
    assert "no such file" in command("grade", tmp_path / "absent.ipynb").stdout
    for options, cause in (
        (["--device", "gpu"], "not a device"),
        (["--device", "cuda:99"], "not available"),
        (["--timeout", "0"], "positive"),
    ):
        done = command("grade", tmp_path / "too slow.ipynb", *options)
        assert done.returncode == 2 and cause in done.stderr and "Traceback" not in done.stderr


def test_it_works_without_fork(tmp_path):
    notebooks = {"crash": Work.solved().add(SECOND, "import os; os._exit(1)")}
    results, done = grade_all(tmp_path, notebooks, TORCH_PATTERNS_FORK="off")
    assert scores(results) == {"crash": 12}
    assert "Not sandboxed" in done.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="these limits need Linux")
@pytest.mark.parametrize("sandbox", ["on", "off"])
def test_limits_hold_and_no_process_survives(tmp_path, sandbox):
    marker = str(900_000 + os.getpid() + (sandbox == "on") * 10**7)
    cells = (
        "torch.ones(500_000_000)",
        "open('big', 'wb').write(bytes(3_000_000))",
        f"import subprocess; subprocess.Popen(['sleep', '{marker}'], start_new_session=True)",
        "import os; assert not {'MY_TOKEN', 'TORCH_PATTERNS_SEED'} & set(os.environ)",
    )
    environment = {"TORCH_PATTERNS_SANDBOX": sandbox, "MY_TOKEN": "x", "TORCH_PATTERNS_SEED": "5"}
    results, _ = grade_all(
        tmp_path,
        {"greedy": Work.solved().add("setup", *cells)},
        "--memory=1000",
        "--file-size=1",
        **environment,
    )
    memory, size = results["greedy"]["problems"]
    assert "allocate" in memory and "File too large" in size and results["greedy"]["score"] == 12
    assert not [each for each in psutil.process_iter(["cmdline"]) if marker in (each.info["cmdline"] or [])]


@pytest.mark.skipif(sys.platform != "linux", reason="the sandbox needs Linux")
def test_sandbox_hides_files_and_the_network(tmp_path):
    secret = save(tmp_path / "other" / "submission.txt", b"theirs")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        attempts = [
            f"open({str(secret)!r}).read()",
            f"open({str(course.find_lesson('05').solution)!r}).read()",
            f"open({str(course.find_lesson('05').notebook)!r}, 'r+')",
            "open(torch.__file__, 'r+')",
            f"import socket; socket.create_connection({listener.getsockname()!r}, timeout=2)",
        ]
        results, done = grade_all(
            tmp_path, {"curious": Work.solved().add("setup", *attempts, "open('mine', 'w')")}
        )
    if "Not sandboxed" in done.stderr:
        pytest.skip(done.stderr)
    errors = [problem.split(": ")[1] for problem in results["curious"]["problems"]]
    assert errors == [
        "FileNotFoundError",
        "FileNotFoundError",
        "OSError",
        "OSError",
        "ConnectionRefusedError",
    ]
