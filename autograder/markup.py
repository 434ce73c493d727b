"""The one piece of markup in the package's messages: `code` between backticks."""

import html
import re


def to_html(text: str) -> str:
    """Escape `text`, so that nothing in it acts as HTML, and set its code spans."""
    return re.sub(r"`([^`\n]+)`", r"<code>\1</code>", html.escape(text))
