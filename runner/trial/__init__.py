"""A plan in, findings out: what runs next, and the conclusion. It knows no kind of task."""
