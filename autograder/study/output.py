"""Shows something in a notebook, or prints it anywhere else."""

import sys
from dataclasses import dataclass


@dataclass(frozen=True, repr=False)
class Page:
    text: str
    html: str

    def __repr__(self) -> str:
        return self.text

    def _repr_html_(self) -> str:
        return self.html


def in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def show(thing: object) -> None:
    if in_notebook():
        from IPython.display import display

        display(thing)
    else:
        print(thing)
