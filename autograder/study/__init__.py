"""Working through the course: checks, help, progress and the learner's folder."""
