"""CSV files as spreadsheets really save them, and as they can safely open them."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from autograder.storage import decode

MAX_BYTES = 20_000_000
DELIMITERS = ",;\t|"


def readings(path: Path) -> list[list[list[str]]]:
    """The file's rows under each delimiter that it may have. The caller knows which header to look for."""
    if not path.is_file():
        raise ValueError(f"There is no file {path}.")
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{path} is larger than {MAX_BYTES // 10**6} MB, the limit for a table.")
    if (data := path.read_bytes()).startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise ValueError(f"{path} is a workbook, not a CSV file. Save it as CSV from the spreadsheet.")
    text = decode(data).replace("\0", "").replace("\x1a", "")
    try:
        return [
            list(csv.reader(io.StringIO(text, newline=None), delimiter=each, skipinitialspace=True))
            for each in DELIMITERS
        ]
    except csv.Error as error:
        raise ValueError(f"{path} cannot be read as CSV: {error}.") from None


def as_text(value: object) -> object:
    """A leading apostrophe keeps a spreadsheet from running a name as a formula."""
    if isinstance(value, float):
        return f"{value:.10g}"
    return (
        f"'{value}" if isinstance(value, str) and re.match(r"\s*[=+@-].|[\t\r]", value, re.DOTALL) else value
    )


def to_csv(rows: Iterable[Sequence[object]], *, marked: bool = True) -> bytes:
    """`marked` adds the byte-order mark without which Excel misreads accents."""
    text = io.StringIO()
    csv.writer(text).writerows([as_text(value) for value in row] for row in rows)
    return text.getvalue().encode("utf-8-sig" if marked else "utf-8", "replace")
