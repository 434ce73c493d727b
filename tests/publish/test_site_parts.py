"""The parts of the site's build that need no lesson to run."""

import json
import math

import pytest

from autograder import course
from autograder.cli import main
from autograder.doctor.report import Entry
from autograder.grading.verdict import Result, Verdict
from autograder.mistakes import catalogue
from autograder.publish.colab import Repository
from autograder.publish.site import comparisons, damage, folder, manual, mistake_pages, running
from autograder.publish.site.cache import Cache, fingerprint
from tests.submissions import save


def contents(root):
    return {
        path.relative_to(root).as_posix(): path.read_bytes() for path in root.rglob("*") if path.is_file()
    }


def deliver(tmp_path, *names):
    built = tmp_path / "-".join(["built", *names]).replace("/", "-")
    for name in names:
        save(built / name, b"built")
    folder.deliver(built, tmp_path / "site")


@pytest.mark.parametrize("name", ["site", "site/index.html", "site/.git/HEAD"])
def test_a_folder_that_is_not_ours_is_refused_before_a_lesson_runs(name, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(running, "run", lambda *_: pytest.fail("a lesson ran"))
    save(tmp_path / name, b"mine")
    assert main(["site", str(tmp_path / "site")]) == 2
    assert "new or empty folder" in capsys.readouterr().err
    assert contents(tmp_path) == {name: b"mine"}


@pytest.mark.parametrize("option", ["--repo=course", "--lessons=99"])
def test_a_bad_option_writes_nothing(option, tmp_path):
    assert main(["site", str(tmp_path / "site"), option]) == 2
    assert not list(tmp_path.iterdir())


def test_a_rebuild_replaces_only_its_own_files(tmp_path):
    site = tmp_path / "site"
    deliver(tmp_path, "index.html", "lessons/old.html")
    save(site / "CNAME", b"mine")
    deliver(tmp_path, "index.html", "new.html")
    before = contents(site)
    assert before.keys() == {"index.html", "new.html", "CNAME", folder.LEDGER}
    with pytest.raises(ValueError, match="in the way"):
        deliver(tmp_path, "CNAME")
    assert contents(site) == before


@pytest.mark.parametrize("files", [["../notes.txt"], "notes.txt", [1]])
def test_a_damaged_ledger_deletes_nothing(files, tmp_path):
    save(tmp_path / "notes.txt", b"mine")
    save(tmp_path / "site" / folder.LEDGER, json.dumps({"format": 1, "files": files}).encode())
    with pytest.raises(ValueError, match="does not list files of that folder"):
        deliver(tmp_path, "index.html")
    assert (tmp_path / "notes.txt").exists()


def test_the_cache_computes_again_only_what_changed_or_is_damaged(tmp_path):
    lesson = course.find_lesson("02")
    cache = Cache(tmp_path)
    count = iter(range(9))

    def get(code):
        return cache.get("run", fingerprint(lesson, [code], []), int, lambda: next(count))

    assert [get("a"), get("a"), get("b"), get("b")] == [0, 0, 1, 1]
    save(tmp_path / "run.json", b"[")
    assert get("b") == 2


@pytest.mark.full
def test_a_lesson_that_fails_is_named():
    with pytest.raises(ValueError, match=r"(?s)02_zero_grad did not run.*ZeroDivisionError"):
        running._execute(course.find_lesson("02"), {"demo": "1 / 0"})


def test_every_mistake_with_a_page_has_its_lines():
    paged = {each.id for lesson in (*course.lessons(), None) for each in mistake_pages.with_a_page(lesson)}
    assert paged - mistake_pages.all_lines().keys() == set(), f"add them to {mistake_pages.LINES}"
    assert mistake_pages.all_lines().keys() <= paged
    assert {"missing-autocast", "missing-zero-grad"} <= mistake_pages.named_by_the_doctor()


def test_exactly_the_pages_without_a_stored_answer_or_a_figure_compare_two_runs():
    assert not mistake_pages.with_a_page(None), "only a lesson's mistakes are measured"
    assert comparisons.TASKS.keys() == {
        mistake.id
        for lesson in course.lessons()
        for mistake in mistake_pages.with_a_page(lesson)
        if not (mistake_pages.all_lines()[mistake.id].figure or damage._source_of(mistake.id, lesson))
    }


def compared(mistake):
    lines = mistake_pages.all_lines()[mistake]
    return comparisons.compare(mistake, lines.code("-"), lines.code("+"))


@pytest.mark.parametrize("mistake", comparisons.TASKS)
def test_the_page_shows_that_the_wrong_lines_end_far_worse(mistake):
    runs = compared(mistake)
    assert runs.wrong[-1] > 10 * runs.right[-1]
    entry = catalogue()[mistake]
    page = mistake_pages.page(entry, course.find_lesson(entry.lesson), None, None, [])
    for name, losses in {"Wrong": runs.wrong, "Correct": runs.right}.items():
        [row] = (line.split("|") for line in page.splitlines() if line.startswith(f"| {name} |"))
        assert [float(row[2]), float(row[3])] == pytest.approx([losses[0], losses[-1]], rel=0.005)


def test_the_wrong_runs_have_their_pages_symptoms():
    assert compared("loss-never-changes").wrong == pytest.approx([math.log(2)] * comparisons.UPDATES)
    assert len(set(compared("zero-gradients").wrong)) == 1
    losses = compared("weights-overwritten").wrong
    jumps = [update for update in range(1, len(losses)) if losses[update] > losses[update - 1]]
    assert jumps == list(range(comparisons.VALIDATE_EVERY, len(losses), comparisons.VALIDATE_EVERY))


def test_the_lines_name_a_figure_of_their_lesson():
    for mistake, lines in mistake_pages.all_lines().items():
        if lines.figure:
            notebook = course.find_lesson(catalogue()[mistake].lesson).notebook
            assert f"figures.{lines.figure}(" in notebook.read_text(encoding="utf-8"), mistake


def test_the_manual_has_every_page_of_the_docs():
    assert set(manual.DOCS.glob("*.md")) - set(manual.listed()) == {manual.SYMPTOMS}


@pytest.mark.parametrize(
    ("name", "site"),
    [("Ada/Course", "https://ada.github.io/Course/"), ("Ada/ada.github.io", "https://ada.github.io/")],
)
def test_the_sites_address_follows_from_the_repository(name, site):
    assert Repository(name).site == site


def test_a_verdict_links_to_its_mistakes_page_if_there_is_one(monkeypatch):
    def shown(mistake):
        verdict = Verdict("train_step", "failed", 0, (Result("a demand", "failed", "seen", mistake),))
        return str(verdict), verdict._repr_html_()

    monkeypatch.setattr(course, "_site", lambda: None)
    assert "http" not in "".join(shown("missing-zero-grad"))
    monkeypatch.setattr(course, "_site", lambda: "https://ada.github.io/course/")
    for text in shown("missing-zero-grad"):
        assert "https://ada.github.io/course/mistakes/missing-zero-grad.html" in text
    assert "http" not in "".join(shown("extra-forward"))


def test_a_doctors_finding_links_to_its_mistakes_page(monkeypatch):
    finding = Entry("missing-autocast", "error", "train.py", 1, "seen", "", None, "title", "remedy", None)
    monkeypatch.setattr(course, "_site", lambda: None)
    assert "http" not in str(finding)
    monkeypatch.setattr(course, "_site", lambda: "https://ada.github.io/course/")
    assert "https://ada.github.io/course/mistakes/missing-autocast.html" in str(finding)
