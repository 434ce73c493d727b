"""The website, as files and in Chromium. It is built from lesson 02, or with --full from every lesson."""

import base64
import json
import lzma
import os
import re
import subprocess
import sys
import threading
from functools import cache, partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import chardet
import pytest
import yaml
from bs4 import BeautifulSoup
from filelock import FileLock

from autograder import course
from autograder.cli import main
from autograder.publish.colab import Repository
from autograder.publish.site import mistake_pages, recording
from autograder.publish.site.build import build
from autograder.publish.site.cache import Cache
from autograder.publish.site.figures import Control, Figure, Frame
from tests.built import cells
from tests.test_browser import BROWSER, expect, picture, playwright

REPOSITORY = Repository("Owner/course")
LESSON = "lessons/02_zero_grad.html"
BRIGHTNESS = r"Number(getComputedStyle(document.body).backgroundColor.match(/\d+/)[0])"
PAGES = ["index.html", LESSON, "mistakes/missing-zero-grad.html"]


@pytest.fixture(scope="session")
def lessons(pytestconfig):
    return course.select_lessons(None if pytestconfig.getoption("full") else "02")


@pytest.fixture(scope="session")
def site(lessons, tmp_path_factory):
    """Built once for all of pytest's workers. TORCH_PATTERNS_SITE_CACHE names a cache of earlier runs."""
    shared = tmp_path_factory.getbasetemp()
    shared = shared.parent if "PYTEST_XDIST_WORKER" in os.environ else shared
    folder = shared / "host" / "course"
    runs = Cache(shared / os.environ.get("TORCH_PATTERNS_SITE_CACHE", "runs"))
    with FileLock(shared / "site.lock"):
        if not folder.exists():
            assert build(folder, lessons, REPOSITORY, runs) == "", "Sphinx warned"
    return folder


@cache
def soup(path):
    return BeautifulSoup(path.read_text(encoding="utf-8"), "html.parser")


@cache
def ids(path):
    return {tag["id"] for tag in soup(path).find_all(id=True)}


def pages_of(site):
    return [path for path in site.rglob("*.html") if "_static" not in path.parts]


def test_no_link_is_broken_and_nothing_comes_from_another_host(site):
    faults = []
    for path in pages_of(site):
        tags = soup(path).find_all(True)
        links = [(tag, tag.get("href") or tag.get("src") or "") for tag in tags]
        frames = [(tag, json.loads(tag["data-frames"])) for tag in tags if tag.has_attr("data-frames")]
        links += [(tag, image) for tag, each in frames for image, _ in each.values()]
        for tag, link in links:
            address = urlsplit(link)
            target = (path.parent / unquote(address.path)).resolve() if address.path else path
            if address.netloc:
                is_sound = tag.name == "a" or tag.get("rel") == ["canonical"]
            else:
                is_sound = target.is_file() and (not address.fragment or address.fragment in ids(target))
            faults += [] if is_sound else [f"{path.name}: {link}"]
    assert faults == []


def squeezed(text):
    return re.sub(r"[\s`*]", "", text)


def test_no_solution_final_hint_or_explanation_is_published(site, lessons):
    """The search index is made from the pages' text."""
    published = squeezed("".join(soup(path).get_text() for path in pages_of(site)))
    for lesson in course.lessons():
        spoilers = json.loads((course.SOLUTIONS / "help" / f"{lesson.name}.json").read_bytes())["exercises"]
        for name, each in spoilers.items():
            body = each["code"].rpartition('"""')[2]
            for secret in (each["final_hint"], each["explanation"], each["code"]):
                assert squeezed(secret) not in published, name
            assert len(body.strip().splitlines()) < 4 or squeezed(body) not in published, name
    assert "def train_full_epoch" not in soup(site / "manual" / "patterns.html").get_text()
    assert {path.parent.name for path in site.rglob("*.ipynb")} == {"colab"}
    for lesson in lessons:
        assert not [name for name in carried(site, lesson) if name.startswith("autograder/_course/")]


def carried(site, lesson):
    setup = cells(site / "colab" / lesson.notebook.name)["colab-setup"]
    return json.loads(lzma.decompress(base64.b64decode(re.search(r'unpack_grader\("(.+)"\)', setup)[1])))


def test_each_lesson_shows_its_figures_starters_and_a_link_to_colab(site, lessons):
    for lesson in lessons:
        page = soup(site / "lessons" / f"{lesson.name}.html")
        assert page.select("figure[data-frames]") and page.select(".option.right")
        assert page.get_text().count("raise NotImplementedError()") >= len(lesson.exercises)
        assert page.get_text().count("Hint 1 of") == len(lesson.exercises)
        assert not page.select(".traceback")
        assert page.find("a", string="Open in Colab")["href"] == (
            f"https://colab.research.google.com/github/Owner/course/blob/colab-notebooks/{lesson.name}.ipynb"
        )
        index = json.loads(carried(site, lesson)["autograder/course.json"])
        assert index["site"] == "https://owner.github.io/course/"
    assert soup(site / LESSON).select("math[display=block]")


def test_each_mistake_shows_its_lines_and_what_was_measured(site, lessons):
    for lesson in lessons:
        answers = (course.ROOT / "lessons" / lesson.name / "answers.py").read_text(encoding="utf-8")
        for mistake in mistake_pages.with_a_page(lesson):
            page = soup(site / "mistakes" / f"{mistake.id}.html")
            assert squeezed(mistake.symptom or mistake.title) in squeezed(page.title.string)
            assert page.select(f'article a[href="../lessons/{lesson.name}.html"]')
            assert f'"{mistake.id}"' not in answers or page.select_one(".evidence").get_text()
            lines = mistake_pages.all_lines()[mistake.id]
            assert page.select_one(".lines-wrong pre").get_text().strip() == lines.code("-")
            assert page.select_one(".lines-right pre").get_text().strip() == lines.code("+")
            assert bool(page.select("figure.chart")) == bool(lines.figure), mistake.id
            assert page.select("#the-damage-measured :is(.evidence, figure, td)"), mistake.id


@pytest.fixture(scope="module")
def browser():
    if BROWSER is None:
        pytest.skip("needs Chromium")
    with playwright.sync_playwright() as driver:
        quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
        yield driver.chromium.launch(executable_path=BROWSER, args=quiet)


@pytest.fixture
def page(browser, site):
    """The site is served from a subfolder, as GitHub Pages does. Any failed or foreign request fails."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=site.parent))
    threading.Thread(target=server.serve_forever).start()
    base = f"http://127.0.0.1:{server.server_port}/course/"
    page = browser.new_page(base_url=base, viewport={"width": 1360, "height": 1000})
    page.set_default_timeout(90_000)
    faults = []

    def refuse(route):
        faults.append(route.request.url)
        route.abort()

    page.route(lambda address: not address.startswith(base), refuse)
    page.on("response", lambda response: response.status < 400 or faults.append(response.url))
    page.on("pageerror", faults.append)
    yield page
    page.close()
    server.shutdown()
    server.server_close()
    assert faults == []


def test_a_reader_moves_a_control_and_answers_a_question(page):
    page.goto("index.html")
    assert page.evaluate(BRIGHTNESS) > 200
    picture(page, "site")
    page.locator("article").get_by_role("link", name="02. Clearing gradients").last.click()
    figure = page.locator("figure[data-frames]").first
    before = figure.locator("img").get_attribute("src")
    figure.get_by_role("slider").press("Home")
    lowest = figure.locator(".value").inner_text()
    assert json.loads(figure.get_by_role("slider").get_attribute("data-options"))[0] == lowest
    expect(figure.locator("figcaption")).to_contain_text(lowest)
    expect(figure.locator("img")).not_to_have_attribute("src", before)
    assert figure.locator("img").evaluate("image => image.decode().then(() => image.naturalWidth)") > 500

    option = page.locator(".option.wrong").first
    expect(option.locator("blockquote")).to_be_hidden()
    option.locator("summary").click()
    expect(option.locator("blockquote")).to_be_visible()


def test_controls_with_too_many_combinations_move_one_at_a_time(page):
    numbers = list(map(str, range(9)))
    controls = [
        Control("Slider", "a", numbers),
        Control("Choice", "b", numbers),
        Control("Switch", "c", ["", ""]),
    ]
    positions = recording.positions([9, 9, 2], (1, 2, 1))
    frames = [Frame(position, b"", f"<i>{position}", 10, 10) for position in positions]
    page.route("**/*.webp", lambda route: route.fulfill(body=b""))
    page.goto("_static/")
    page.set_content(Figure(controls, (1, 2, 1), frames).html(root=""))
    page.add_script_tag(url="site.js")
    expect(page.locator(".aside")).to_contain_text("162 combinations")
    page.get_by_role("slider").press("End")
    expect(page.locator("figcaption")).to_have_text("<i>(8, 2, 1)")
    page.get_by_role("checkbox").uncheck()
    expect(page.locator("figcaption")).to_have_text("<i>(1, 2, 0)")
    page.get_by_role("combobox").select_option("5")
    expect(page.locator("figcaption")).to_have_text("<i>(1, 5, 1)")
    expect(page.get_by_role("checkbox")).to_be_checked()


def test_search_and_the_box_of_symptoms_find_a_mistake(page):
    page.goto("index.html")
    page.locator(".search-button__button:visible").first.click()
    page.keyboard.type("loss diverges")
    page.keyboard.press("Enter")
    expect(page.locator('ul.search a[href*="mistakes/missing-zero-grad.html"]').first).to_be_visible()

    page.goto("mistakes/index.html")
    box = page.locator("article input")
    box.fill("loss diverges")
    expect(page.locator('.found a[href="missing-zero-grad.html"]')).to_be_visible()
    box.fill("OOM")
    expect(page.locator(".found li").first).to_contain_text("memory")


def test_pages_fit_a_phone_and_follow_the_dark_theme(page, site, full):
    page.set_viewport_size({"width": 360, "height": 740})
    page.emulate_media(color_scheme="dark")
    for name in [path.relative_to(site).as_posix() for path in pages_of(site)] if full else PAGES:
        page.goto(name)
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, name
        assert page.evaluate(BRIGHTNESS) < 50, name
    page.locator(".primary-toggle:visible").click()
    page.get_by_role("link", name="Find a mistake").click()
    expect(page.locator("article input")).to_be_visible()


@pytest.mark.full
def test_site_builds_without_the_pretrained_model_and_says_so(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "empty"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert main(["site", str(tmp_path / "site"), "--lessons=30", f"--cache={tmp_path / 'runs'}"]) == 0
    page = soup(tmp_path / "site" / "lessons" / "30_fine_tuning.html")
    assert "Some demos are missing" in page.get_text() and page.select("figure[data-frames]")
    assert page.find("a", string="Download for Colab")["href"] == "../colab/30_fine_tuning.ipynb"
    assert not list((tmp_path / "runs").glob("*-run.json"))


@pytest.mark.skipif(sys.platform != "linux", reason="the workflow runs on Linux")
def test_the_workflow_pushes_the_notebooks_where_the_links_lead(repository, tmp_path):
    def git(*arguments):
        return subprocess.run(["git", *arguments], cwd=tmp_path, check=True, capture_output=True).stdout

    git("clone", "--bare", repository, "origin")
    git("clone", "origin", "checkout")
    workflow = yaml.safe_load((course.ROOT / ".github" / "workflows" / "publish.yml").read_bytes())
    script = workflow["jobs"]["colab-notebooks"]["steps"][-1]["run"]
    runner = {"RUNNER_TEMP": str(tmp_path), "GITHUB_REPOSITORY": REPOSITORY.name, "GITHUB_SHA": "0"}
    (installed := tmp_path / "installed").mkdir()  # the job installs only chardet
    for path in Path(chardet.__file__).parents[1].iterdir():
        if path.name.startswith("chardet") or "__mypyc" in path.name:
            (installed / path.name).symlink_to(path)
    runner["PYTHONPATH"] = str(installed)
    bare_python = f'python() {{ "{sys.executable}" -S "$@"; }}\n'
    subprocess.run(
        ["bash", "-ec", bare_python + script], cwd=tmp_path / "checkout", env=os.environ | runner, check=True
    )
    for lesson in course.lessons():
        branch, _, name = REPOSITORY.published(lesson.name).partition("/blob/")[2].partition("/")
        notebook = json.loads(git("-C", "origin", "show", f"{branch}:{name}"))
        assert notebook["metadata"]["accelerator"] == "GPU"
        assert "unpack_grader" in notebook["cells"][1]["source"]
