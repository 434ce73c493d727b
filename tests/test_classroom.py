"""A class, from `init` to the exports."""

import base64
import csv
import io
import json
import lzma
import os
import re
import shutil
import subprocess
import sys
import time
import zipfile

import nbformat
import pytest
from nbgrader.api import Gradebook

from autograder.cli import main
from tests.submissions import DIVIDES_BY_THE_COUNT, FIRST, LESSON, NAME, Work, code, command, save

ASSIGNMENT = LESSON.name
SOLVED, BLANK = bytes(Work.solved()), bytes(Work())
PARTLY = bytes(Work.solved().write(FIRST, DIVIDES_BY_THE_COUNT))


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    folder = tmp_path_factory.mktemp("template") / "course"
    done = command("class", "init", folder, "--lessons", "05")
    assert done.returncode == 0, done.stderr
    return folder


@pytest.fixture
def taught(template, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_PATTERNS_SEED", "")  # the course's configuration sets it; this restores it
    return shutil.copytree(template, tmp_path / "my course")


def run(action, taught, *options):
    return main(["class", action, str(taught), *map(str, options)])


def hand_in(taught, student, content, name=NAME):
    return save(taught / "submitted" / student / ASSIGNMENT / name, content)


def zipped(path, files):
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return path


def submitted(taught):
    return {
        path.parts[-3]: path.read_bytes() for path in (taught / "submitted").glob(f"*/{ASSIGNMENT}/{NAME}")
    }


def table(path):
    return list(csv.reader(io.StringIO(path.read_text(encoding="utf-8-sig"))))


def exported(taught):
    assert run("export", taught) == 0
    return {row[0]: (row[5], row[7]) for row in table(taught / "grades.csv")[1:]}


def gradebook(taught):
    return Gradebook(f"sqlite:///{taught / 'gradebook.db'}", "course")


def test_init_releases_nothing_secret_and_never_overwrites(taught, tmp_path):
    released = (taught / "release" / ASSIGNMENT / NAME).read_text(encoding="utf-8")
    seed = (taught / "private" / "seed.txt").read_text().strip()
    assert not re.search(rf"SOLUTION|hidden_test|{seed}|import .*solution", released)
    assert released.count("final=False") == 3
    syllabus = (taught / "syllabus.md").read_text(encoding="utf-8")
    assert "Minutes: 30. Points: 12. Prerequisites: 01 (not in this course)" in syllabus
    source = save(
        taught / "source" / ASSIGNMENT / NAME,
        Work(taught / "source" / ASSIGNMENT / NAME).write("predict-1", "Mine"),
    )
    assert run("init", taught, "--lessons", "1,5", "--demo") == 0
    assert Work(source).source("predict-1") == "Mine" and (taught / "release" / "01_training_step").is_dir()
    assert len(submitted(taught)) == 8 and (taught / "private" / "seed.txt").read_text().strip() == seed
    assert (
        run("init", tmp_path)
        == run("grade", tmp_path)
        == run("init", tmp_path / "new", "--lessons", "99")
        == 2
    )


def test_grade_feedback_export_and_report(taught, capsys):
    seed = (taught / "private" / "seed.txt").read_text().strip()
    leaks = f"def accumulate_gradients(*_):\n    print('{seed}')\n    raise ValueError('<script>{seed}')"
    for student, files in {
        "renamed": {"Copy of name (1).ipynb": SOLVED},
        "both copies": {NAME: BLANK, "finished.ipynb": SOLVED},
        "a[1]": {f"{NAME}.txt": PARTLY},
        "=1+1": {"work.json": PARTLY},
        "blank": {NAME: BLANK},
        "leaks": {NAME: Work.solved().write(FIRST, leaks)},
        "cut off": {NAME: BLANK, "finished.ipynb": SOLVED[:4000]},
        "ambiguous": {"one.ipynb": SOLVED, "two.ipynb": PARTLY},
        "other lesson": {NAME: LESSON.notebook.with_name("01_training_step.ipynb").read_bytes()},
    }.items():
        for name, content in files.items():
            hand_in(taught, student, content, name)
    assert run("grade", taught) == 1
    said = capsys.readouterr().out
    assert all(
        cause in said
        for cause in ("cut off or damaged", "hold different answers", "is lesson 01_training_step")
    )
    ungraded = dict.fromkeys(("cut off", "ambiguous", "other lesson"), ("", "could not be graded"))
    graded = {"renamed": 12, "both copies": 12, "a[1]": 11, "'=1+1": 11, "blank": 0, "leaks": 8}
    assert exported(taught) == {name: (str(score), "graded") for name, score in graded.items()} | ungraded
    nbformat.validate(nbformat.read(taught / "autograded" / "renamed" / ASSIGNMENT / NAME, 4))

    with gradebook(taught) as book:
        assert book.find_submission(ASSIGNMENT, "a[1]").score == 11
        book.find_grade("accumulate_gradients-test", ASSIGNMENT, ASSIGNMENT, "a[1]").manual_score = 3.5
        book.find_comment(FIRST, ASSIGNMENT, ASSIGNMENT, "a[1]").manual_comment = "Nearly <there>"
        book.db.commit()
    hand_in(taught, "a[1]", b"", "notes.md")
    assert exported(taught)["a[1]"] == ("", "not graded yet")
    capsys.readouterr(), run("grade", taught)
    assert "1 graded, 5 graded before, 3 could not be graded" in capsys.readouterr().out
    assert exported(taught)["a[1]"] == ("11.5", "graded")

    assert run("feedback", taught) == run("report", taught) == 0
    pages = {path.parts[-3]: path.read_text(encoding="utf-8") for path in taught.glob("feedback/*/*/*.html")}
    assert len(pages) == 9 and not any(
        re.search(f"{seed}|hidden_test|<script", page) for page in pages.values()
    )
    assert all(
        text in pages["a[1]"] for text in ("11.5 of 12", "Nearly &lt;there&gt;", "unweighted-micro-batches")
    )
    report = (taught / "report.html").read_text(encoding="utf-8")
    assert re.search(r"unweighted-micro-batches.*?</span>2</span>", report)
    assert (
        command(
            "generate_feedback", ASSIGNMENT, "--student=renamed", "--force", cwd=taught, module="nbgrader"
        ).returncode
        == 0
    )


def test_instructors_points_and_tests_count_as_under_stock(taught, capsys):
    source = Work(taught / "source" / ASSIGNMENT / NAME)
    test = source.cells[source.index("accumulate_gradients-test")]
    test["metadata"]["nbgrader"]["points"] = 2
    marks = {**test["metadata"]["nbgrader"], "grade_id": "documented", "points": 1}
    hidden = "### BEGIN HIDDEN TESTS\nassert accumulate_gradients.__doc__, 'SECRET'\n### END HIDDEN TESTS"
    source.cells.append(code(hidden, id="documented", metadata={"nbgrader": marks}))
    save(taught / "source" / ASSIGNMENT / NAME, source)
    hand_in(taught, "solved", SOLVED)
    assert run("grade", taught) == 2 and "class release" in capsys.readouterr().err
    assert run("release", taught) == 0

    work = Work.solved(path=taught / "release" / ASSIGNMENT / NAME)
    hand_in(taught, "solved", work)
    hand_in(taught, "partly", work.write(FIRST, DIVIDES_BY_THE_COUNT))
    assert run("grade", taught) == run("feedback", taught) == 0
    ours = exported(taught)
    assert ours == {"solved": ("11", "graded"), "partly": ("9.5", "graded")}
    assert "SECRET" not in next(taught.glob("feedback/partly/*/*.html")).read_text(encoding="utf-8")
    assert (
        command(
            "autograde", ASSIGNMENT, "--force", "--student=partly", cwd=taught, module="nbgrader"
        ).returncode
        == 0
    )
    assert not list(taught.glob("autograded/partly/*/*.json")) and exported(taught) == ours


def test_killed_halfway_it_resumes(taught):
    for number in range(10):
        hand_in(taught, f"s{number}", SOLVED)
    grading = subprocess.Popen([sys.executable, "-m", "autograder", "class", "grade", taught, "--jobs=1"])
    while len(list(taught.glob("autograded/*/*/*.json"))) < 2:
        assert grading.poll() is None
        time.sleep(0.02)
    grading.kill(), grading.wait()
    halfway = set(exported(taught).values())
    assert halfway == {("12", "graded"), ("", "not graded yet")}
    assert run("grade", taught) == 0
    assert list(exported(taught).values()) == [("12", "graded")] * 10


def test_another_version_needs_a_flag(taught, capsys):
    save(taught / "torch-patterns.json", json.dumps({"format": 1, "grader_version": "0.0.1"}).encode())
    assert run("grade", taught) == 2 and "0.0.1" in capsys.readouterr().err
    assert run("grade", taught, "--accept-version") == 0


def test_canvas_from_zip_to_gradebook_import(taught, tmp_path):
    roster = (
        "Student,ID,SIS User ID,SIS Login ID,Section\n    Points Possible,,,,\n"
        '"Ng, Zoë",101,s1,zng,A\n"=cmd, X",102,s2,x,A\n"Roe, Al",103,s3,al,B\n'
    )
    download = zipped(
        tmp_path / "submissions.zip",
        {
            f"ngzoe_101_9001_{NAME}": BLANK,
            "ngzoe_101_9002_final-1.ipynb": SOLVED,
            f"cmdx_LATE_102_9003_{NAME}": PARTLY,
            f"stranger_999_9004_{NAME}": SOLVED,
            "notes.txt": b"?",
            "__MACOSX/._x": b"",
        },
    )
    before = download.read_bytes()
    for _ in range(2):
        assert (
            run("import", taught, download, "--roster", save(tmp_path / "roster.csv", roster.encode())) == 1
        )
    assert submitted(taught) == {"101": SOLVED, "102": PARTLY} and download.read_bytes() == before
    assert len(list((taught / "unmatched").iterdir())) == 2 and not (taught / "replaced").exists()
    assert run("grade", taught) == run("export", taught, "--format=canvas") == run("export", taught) == 0
    assert table(taught / "grades-canvas.csv") == [
        ["Student", "ID", "SIS User ID", "SIS Login ID", "Section", ASSIGNMENT],
        ["Points Possible", "", "", "", "", "12"],
        ["Ng, Zoë", "101", "", "zng", "A", "12"],
        ["'=cmd, X", "102", "", "x", "A", "11"],
        ["Roe, Al", "103", "", "al", "B", ""],
    ]
    assert [row[8] for row in table(taught / "grades.csv")[1:]] == ["no", "yes", "no"]


def test_moodle_from_zip_to_worksheet(taught, tmp_path):
    inner = zipped(tmp_path / "inner.zip", {f"work/{NAME}": SOLVED}).read_bytes()
    files = {
        f"Zoë Ng_11_assignsubmission_file_/{NAME}": PARTLY,
        "Al Roe_12_assignsubmission_file/work.zip": inner,
        f"Al Roe_13_assignsubmission_file_{NAME}": SOLVED[:999],
    }
    assert run("import", taught, zipped(tmp_path / "moodle.zip", files)) == 0
    assert sorted(path.name for path in (taught / "submitted").iterdir()) == [
        "al_roe_12",
        "al_roe_13",
        "zoe_ng",
    ]
    run("grade", taught)
    rows = [
        "ID;Nimi;Tila;Arvosana;Enintään;Muutettu",
        *(f"Osallistuja {n};Nimi {n};ok;;100,00;-" for n in (11, 12, 13)),
    ]
    worksheet = save(tmp_path / "worksheet.csv", "\r\n".join(rows).encode("utf-8-sig"))
    assert run("export", taught, "--format=moodle", "--worksheet", worksheet) == 0
    filled = table(taught / "grades-moodle.csv")
    assert [row[3] for row in filled] == ["Arvosana", "91,67", "100,00", ""] and filled[1][5] == "-"


def test_blackboard_takes_the_last_attempt_and_nbgraders_late_policy(taught, tmp_path):
    def attempt(user, day, name):
        return f"Week_5_{user}_attempt_2026-03-{day}-10-00-00{name}"

    first = {attempt("z_ng", "01", f"_{NAME}"): PARTLY, attempt("al", "01", f"_{NAME}"): SOLVED}
    assert run("import", taught, zipped(tmp_path / "first.zip", first)) == 0
    later = {
        attempt("z_ng", "09", "_v2.ipynb"): SOLVED,
        attempt("z_ng", "09", ".txt"): "Name: Zoë Ng (z_ng)\n".encode(),
    }
    assert (
        run("import", taught, zipped(tmp_path / "all.zip", first | later))
        == run("import", taught, tmp_path / "first.zip")
        == 0
    )
    assert submitted(taught) == {"z_ng": SOLVED, "al": SOLVED}
    assert [path.read_bytes() for path in taught.glob("replaced/z_ng/*/*.ipynb")] == [PARTLY]
    with gradebook(taught) as book:
        book.update_or_create_assignment(ASSIGNMENT, duedate="2026-03-05 00:00:00 UTC")
    with (taught / "nbgrader_config.py").open("a") as config:
        config.write('c.LateSubmissionPlugin.penalty_method = "zero"\n')
    run("grade", taught)
    assert exported(taught) == {"al": ("12", "graded"), "z_ng": ("0", "graded")}


@pytest.mark.parametrize(
    "names",
    [
        [f"ann/{NAME}", f"bo/deep/{NAME}"],
        [f"class/ann/{ASSIGNMENT}/{NAME}", f"class/bo/{ASSIGNMENT}/{NAME}"],
        ["ann.ipynb", f"bo_{NAME}"],
        ["week/ann.ipynb", "week/bo (1).ipynb"],
        [f"ann/{NAME}"],
    ],
)
def test_plain_folders(taught, tmp_path, names):
    for name in names:
        save(tmp_path / "inbox" / name, SOLVED)
    assert run("import", taught, tmp_path / "inbox") == 0
    assert submitted(taught) == dict.fromkeys(["ann", "bo"][: len(names)], SOLVED)
    assert all((tmp_path / "inbox" / name).exists() for name in names)


@pytest.mark.parametrize(
    "name", ["../outside.ipynb", "/absolute.ipynb", "a\\..\\..\\b.ipynb", "C:/drive.ipynb"]
)
def test_unsafe_archive_is_refused_whole(taught, tmp_path, capsys, name):
    assert run("import", taught, zipped(tmp_path / "bad.zip", {f"ann/{NAME}": SOLVED, name: b"x"})) == 2
    assert "unsafe path" in capsys.readouterr().err and submitted(taught) == {}


def test_oversized_or_broken_archive_is_refused(taught, tmp_path, capsys, monkeypatch):
    download = zipped(tmp_path / "big.zip", {f"ann/{NAME}": SOLVED})
    assert run("import", taught, save(tmp_path / "cut.zip", download.read_bytes()[:100])) == 2
    monkeypatch.setattr("autograder.classroom.archives.MAX_TOTAL_BYTES", 1000)
    assert run("import", taught, download) == 2
    error = capsys.readouterr().err
    assert "cannot be unpacked" in error and "The limits are" in error and submitted(taught) == {}


@pytest.mark.skipif(sys.platform != "linux", reason="Gradescope runs Linux")
def test_gradescope_scripts(taught, tmp_path, full):
    assert run("gradescope", taught) == 0
    root = tmp_path / "autograder"
    with zipfile.ZipFile(taught / "gradescope" / f"{ASSIGNMENT}.zip") as archive:
        assert archive.getinfo("run_autograder").external_attr >> 16 & 0o111
        archive.extractall(root / "source")
    environment = {**os.environ, "AUTOGRADER_ROOT": str(root), "PYTHONPATH": ""}
    if full:
        subprocess.run(["bash", root / "source" / "setup.sh"], env=environment, check=True)
    else:  # setup.sh downloads torch
        subprocess.run(["bash", "-n", root / "source" / "setup.sh"], check=True)
        (root / "env").symlink_to(sys.prefix)

    def results(content):
        save(root / "submission" / "mine.ipynb", content)
        subprocess.run(["bash", root / "source" / "run_autograder"], env=environment, cwd=root, check=True)
        return json.loads((root / "results" / "results.json").read_bytes())

    assert [(test["score"], test["max_score"]) for test in results(PARTLY)["tests"]] == [
        (3, 4),
        (4, 4),
        (4, 4),
    ]
    assert list(results(PARTLY[:500])) == ["output"]


def test_released_notebooks_export_for_colab_without_solutions(taught, tmp_path):
    assert main(["export", "--colab", str(tmp_path / "colab"), "--course", str(taught)]) == 0
    work = Work(tmp_path / "colab" / NAME)
    packed = re.search(r'unpack_grader\("(.*)"\)', work.source("colab-setup"))[1]
    assert not [name for name in json.loads(lzma.decompress(base64.b64decode(packed))) if "solutions" in name]
    assert work.source("accumulate_tokens-hint") == 'hint("accumulate_tokens", final=False)'


@pytest.mark.skipif(sys.platform == "win32", reason="nbgrader has no exchange on Windows")
def test_stock_exchange_carries_work_in_and_our_feedback_out(taught, tmp_path, full):
    for name in ("exchange", "student"):
        (tmp_path / name).mkdir()
    shared = (
        f"--Exchange.root={tmp_path / 'exchange'}",
        f"--Exchange.cache={tmp_path / 'cache'}",
        "--course=course",
    )

    def nbgrader(action, cwd):
        done = command(action, ASSIGNMENT, *shared, cwd=cwd, module="nbgrader")
        assert done.returncode == 0, done.stderr

    nbgrader("release_assignment", taught)
    if full:
        nbgrader("fetch_assignment", tmp_path / "student")
    fetched = save(tmp_path / "student" / ASSIGNMENT / NAME, SOLVED)
    nbgrader("submit", tmp_path / "student")
    nbgrader("collect", taught)
    assert run("grade", taught) == run("feedback", taught) == 0
    nbgrader("release_feedback", taught)
    nbgrader("fetch_feedback", tmp_path / "student")
    [page] = fetched.parent.glob("feedback/*/*.html")
    assert "12 of 12 points" in page.read_text(encoding="utf-8")
