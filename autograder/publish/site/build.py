"""Runs the lessons, writes every page, and delivers the site."""

import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from autograder import course, notebook_file
from autograder.mistakes import Mistake, catalogue
from autograder.publish import bundle
from autograder.publish.colab import Repository
from autograder.publish.site import damage, folder, generator, lesson_pages, manual, mistake_pages, running
from autograder.publish.site.cache import Cache
from autograder.publish.site.markdown import navigation, raw
from autograder.publish.site.templating import fill
from autograder.storage import write_atomically
from autograder.study.contents import PARTS
from autograder.study.search_box import search_box

PATHS = (
    ("An hour", "Write a training step, and meet your first silent mistake.", "01 02"),
    ("The loop", "Train, evaluate and report numbers that you can trust.", "01 02 03 04 05 06 07 08 09"),
    ("Fine-tuning", "Labels, padding, LoRA and memory, up to a real GPT-2.", "13 15 22 26 27 28 30 33"),
    ("Several GPUs", "DDP, samplers, FSDP and resuming. A laptop is enough.", "05 17 18 19 20 21 34"),
)
FRONT_FIGURE = "missing-zero-grad"
FRONT_VERDICT = "unscaled-accumulation"


@dataclass(frozen=True)
class Chapter:
    """A lesson, with all that was computed for it."""

    lesson: course.Lesson
    run: running.Run
    mistakes: list[Mistake]
    damage: dict[str, damage.Damage | None]

    @property
    def part(self) -> str:
        return PARTS[max(number for number in PARTS if number <= self.lesson.number)]


def _chapter(lesson: course.Lesson, cache: Cache) -> Chapter:
    run = running.run(lesson, cache)
    if run.lacks_its_model:
        print(f"Lesson {lesson.number} could not get its pretrained model. Its page says what is missing.")
    mistakes = mistake_pages.with_a_page(lesson)
    return Chapter(lesson, run, mistakes, damage.measure(lesson, [each.id for each in mistakes], cache))


def _parts(chapters: Sequence[Chapter]) -> dict[str, list[Chapter]]:
    return {part: list(within) for part, within in groupby(chapters, lambda chapter: chapter.part)}


def _front_page(chapters: Sequence[Chapter], repository: Repository | None) -> str:
    lessons = {chapter.lesson.number: chapter.lesson for chapter in chapters}
    paths = [
        (name, about, steps)
        for name, about, numbers in PATHS
        if (steps := [lessons[number] for number in numbers.split() if number in lessons])
    ]
    figures = [
        mistake_pages.figure_of(mistake, chapter.lesson, chapter.run)
        for chapter in chapters
        for mistake in chapter.mistakes
        if mistake.id == FRONT_FIGURE
    ]
    verdicts = [
        (catalogue()[FRONT_VERDICT], measured)
        for chapter in chapters
        if (measured := chapter.damage.get(FRONT_VERDICT))
    ]
    parts = _parts(chapters)
    values = {"lessons": list(lessons.values()), "repository": repository}
    return fill(
        "index.md",
        top=raw(fill("front.html", paths=paths, figures=figures, verdicts=verdicts, **values)),
        contents=raw(fill("contents.html", parts=parts)),
        navigation=[
            navigation(["Find a mistake <mistakes/index>", "manual/index"]),
            *(navigation([f"lessons/{c.lesson.name}" for c in parts[part]], part) for part in parts),
        ],
        **values,
    )


def _mistake_pages(chapters: Sequence[Chapter]) -> dict[str, str]:
    every = [mistake for chapter in chapters for mistake in chapter.mistakes]
    pages = {}
    for chapter in chapters:
        for mistake in chapter.mistakes:
            figure = mistake_pages.figure_of(mistake, chapter.lesson, chapter.run)
            measured = chapter.damage.get(mistake.id)
            pages[mistake.id] = mistake_pages.page(mistake, chapter.lesson, measured, figure, every)
    groups = {
        part: [mistake for chapter in within for mistake in chapter.mistakes]
        for part, within in _parts(chapters).items()
    }
    lists = {
        part: raw(fill("causes.html", mistakes=mistakes, folder=""))
        for part, mistakes in groups.items()
        if mistakes
    }
    lessons = [chapter.lesson for chapter in chapters]
    box = search_box(lambda entry: fill("found.html", entry=entry, lessons=lessons, pages=pages))
    pages["index"] = fill("mistakes.md", box=raw(box.html), lists=lists, count=len(every))
    return {f"mistakes/{name}.md": text for name, text in pages.items()}


def _pages(chapters: Sequence[Chapter], repository: Repository | None) -> dict[str, str]:
    lessons = [chapter.lesson for chapter in chapters]
    pages = {"index.md": _front_page(chapters, repository), **_mistake_pages(chapters)}
    for chapter in chapters:
        text = lesson_pages.page(chapter.lesson, chapter.run, chapter.mistakes, lessons, repository)
        pages[f"lessons/{chapter.lesson.name}.ipynb"] = text
    rows = []
    for path, purpose in manual.listed().items():
        pages[f"manual/{manual.name_of(path)}.md"] = manual.page(path, lessons, repository)
        rows.append((manual.name_of(path), manual.title_of(path), purpose))
    pages["manual/index.md"] = fill("manual.md", rows=rows, navigation=navigation(row[0] for row in rows))
    return pages


def build(target: Path, lessons: Sequence[course.Lesson], repository: Repository | None, cache: Cache) -> str:
    """Returns Sphinx's warnings. `target` is not touched until the whole site is ready."""
    folder.our_files(target)  # refuses now, before the lessons run
    chapters = [_chapter(lesson, cache) for lesson in course.lessons() if lesson in lessons]
    print("Writing the pages", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        source, site = Path(scratch, "source"), Path(scratch, "site")
        for name, text in _pages(chapters, repository).items():
            write_atomically(source / name, text)
        shutil.copytree(manual.DOCS / "images", source / "manual" / "images")
        warnings = generator.generate(source, site, repository)
        for chapter in chapters:
            for figure in chapter.run.figures:
                figure.write_images(site)
            notebook = notebook_file.load(chapter.lesson.notebook)
            text = bundle.self_contained(notebook, chapter.lesson, spoilers=False, repository=repository)
            write_atomically(site / "colab" / chapter.lesson.notebook.name, text)
        (site / ".nojekyll").touch()  # or GitHub Pages, serving a branch, would drop _static/
        folder.deliver(site, target)
    return warnings
