"""A step that a course's configuration adds to `nbgrader generate_assignment`."""

import re
from typing import Any

from nbgrader.preprocessors import NbGraderPreprocessor


class FollowPoints(NbGraderPreprocessor):  # type: ignore[misc]
    """Makes each hidden test award the points that the instructor has set on its cell."""

    def preprocess_cell(self, cell: Any, resources: Any, index: int) -> tuple[Any, Any]:
        if (points := cell.metadata.get("nbgrader", {}).get("points")) is not None:
            cell.source = re.sub(r"(hidden_test\(.*points=)[\d.]+", rf"\g<1>{points}", cell.source)
        return cell, resources
