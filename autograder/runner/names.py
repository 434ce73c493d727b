"""Finds the global names that a cell binds and uses, to decide which cells an answer needs.

Verdicts never come from this: it only chooses what to run.
"""

import ast
import re
import symtable
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache


@dataclass(frozen=True)
class Names:
    binds: frozenset[str] = frozenset()
    uses: frozenset[str] = frozenset()
    imports: frozenset[str] = frozenset()


def _globals_used(table: symtable.SymbolTable) -> Iterator[str]:
    for symbol in table.get_symbols():
        if symbol.is_referenced() and symbol.is_global():
            yield symbol.get_name()
    for child in table.get_children():
        yield from _globals_used(child)


def _imported(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module:
            yield node.module.partition(".")[0]


@lru_cache(maxsize=512)
def names_in(source: str) -> Names:
    without_magics = re.sub(r"^([ \t]*)[%!].*$", r"\1pass", source, flags=re.MULTILINE)
    for code in (source, without_magics):
        try:
            table, tree = symtable.symtable(code, "<cell>", "exec"), ast.parse(code)
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            continue
        bound = (each.get_name() for each in table.get_symbols() if each.is_assigned() or each.is_imported())
        return Names(frozenset(bound), frozenset(_globals_used(table)), frozenset(_imported(tree)))
    return Names(frozenset(re.findall(r"^[ \t]?(?:def|class)\s+(\w+)", source, flags=re.MULTILINE)))
