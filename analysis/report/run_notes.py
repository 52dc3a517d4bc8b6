"""The wording of the notes that runs make."""

from runner.analysis.notes import Note

WORDING: dict[str, str] = {}
"""For each code, a `str.format` template over the note's values."""


def word(note: Note) -> str:
    """A code that only a later release knows is shown as it is, with its values."""
    if note.code in WORDING:
        return WORDING[note.code].format(*note.values)
    return f"{note.code}: {', '.join(note.values)}" if note.values else note.code
