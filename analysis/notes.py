"""What a run noticed, as a code with values. `report/run_notes.py` puts it into words."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Note:
    """Results store the code and not its wording, so rewording leaves them valid."""

    code: str
    values: tuple[str, ...] = ()
