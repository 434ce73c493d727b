"""Reads a class list."""

import re
import unicodedata
from pathlib import Path

from autograder.classroom.students import Student, folded, id_key, safe_id, split_name
from autograder.classroom.tables import readings

# Headers, without case, spaces or punctuation. For each field, earlier ones win.
HEADERS = {
    "id": ("id", "studentid", "userid", "idnumber", "studentnumber", "sid", "sisuserid"),
    "login": ("username", "sisloginid", "loginid", "login", "netid", "user"),
    "first": ("firstname", "givenname", "first", "forename"),
    "last": ("lastname", "surname", "familyname", "last"),
    "full": ("fullname", "name", "student", "studentname"),
    "email": ("email", "emailaddress", "mail"),
    "section": ("section", "group", "groups"),
    "canvas": ("canvasid", "lmsuserid"),
}
KEYS = ("id", "login", "email")
BLANK = ("", "-", "n/a", "#n/a", "null")


def _clean(value: str) -> str:
    value = " ".join(unicodedata.normalize("NFC", value).replace("\u200b", "").replace("\ufeff", "").split())
    value = re.sub(r'^="(.*)"$|^\'(.+)', r"\1\2", value)  # the two ways of marking text for Excel
    return "" if value.casefold() in BLANK else value


def _columns(row: list[str]) -> dict[str, int]:
    words = [re.sub(r"[^a-z]", "", folded(cell)) for cell in row]
    found = {
        field: [words.index(name) for name in names if name in words] for field, names in HEADERS.items()
    }
    columns = {field: places[0] for field, places in found.items() if places}
    if words[:2] == ["student", "id"] and "section" in words:  # Canvas's own gradebook
        columns["canvas"] = 1
    return columns if any(key in columns for key in KEYS) else {}


def _number_as_typed(value: str, where: str) -> str:
    if re.fullmatch(r"\d(?:[.,]\d+)?E\+\d+", value, re.IGNORECASE):
        raise ValueError(
            f"{where}: the id {value} has lost digits in a spreadsheet. Format that column as text."
        )
    if re.fullmatch(r"\d{1,3}([,. ']\d{3})+", value):
        return re.sub(r"\D", "", value)
    return re.sub(r"^(\d+)[.,]00?$", r"\1", value)


def _student(values: dict[str, str], where: str) -> Student | None:
    named = values["full"] or values["first"] or values["last"]
    if not (given := next((values[key] for key in KEYS if values[key]), "")):
        if named and not re.match(r"points possible|total|manual posting|muted", named, re.IGNORECASE):
            raise ValueError(f"{where}: {named} has no id, user name or email address.")
        return None
    first, last = (
        (values["first"], values["last"]) if values["first"] or values["last"] else split_name(values["full"])
    )
    given = _number_as_typed(given, where)
    aliases = {"id": given, "login": values["login"], "canvas": _number_as_typed(values["canvas"], where)}
    kept = {kind: alias for kind, alias in aliases.items() if alias}
    return Student(safe_id(given), first, last, values["email"], values["section"], kept)


def read_roster(path: Path) -> list[Student]:
    headers = [
        (len(columns), -number, rows, columns)
        for rows in readings(path)
        for number, row in enumerate(rows[:30])
        if (columns := _columns(row))
    ]
    if not headers:
        raise ValueError(f"{path} has no header row with a column called id, username or email.")
    _, start, rows, columns = max(headers, key=lambda header: header[:2])
    students: dict[str, Student] = {}
    for number, row in enumerate(rows[1 - start :], 2 - start):
        where, filled = f"{path}, row {number}", [cell for cell in map(_clean, row) if cell]
        is_note = (
            len(filled) == 1 and len(columns) > 1 and re.search(r"\s|^total|^\W", filled[0], re.IGNORECASE)
        )
        if is_note or _columns(row) == columns:
            continue
        if any(cell.strip() for cell in row[len(rows[-start]) :]):
            raise ValueError(
                f"{where} has more fields than the header. Put quotes around a name with a comma."
            )
        values = {
            field: _clean(row[at]) if (at := columns.get(field, len(row))) < len(row) else ""
            for field in HEADERS
        }
        if student := _student(values, where):
            earlier = students.setdefault(id_key(student.id), student)
            if (earlier.name, earlier.email) != (student.name, student.email):
                raise ValueError(
                    f"{where}: the id {student.aliases['id']} is also that of "
                    f"{earlier.name or earlier.email}."
                )
    if not students:
        raise ValueError(f"{path} has a header, but no students.")
    return list(students.values())
