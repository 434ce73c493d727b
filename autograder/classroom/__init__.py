"""Running a class: a standard nbgrader course, with intake, fast grading, feedback and exports."""
