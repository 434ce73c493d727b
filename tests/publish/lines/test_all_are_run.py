import re
from pathlib import Path

from autograder.publish.site.mistake_pages import all_lines


def test_each_entry_has_a_test():
    sources = (path.read_text(encoding="utf-8") for path in Path(__file__).parent.glob("test_*.py"))
    tested = {name.replace("_", "-") for text in sources for name in re.findall(r"def test_(\w+)\(s\)", text)}
    assert tested == all_lines().keys()
