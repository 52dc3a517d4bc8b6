"""How a trial tells its caller what is happening."""

from runner.analysis.report.findings import Findings


class Listener:
    """This one hears nothing. The command line's prints."""

    def note(self, text: str) -> None:
        pass

    def progress(self, done: int, total: int) -> None:
        """Counts this command's runs. The total falls when a variant stops early."""

    def concluded(self, findings: Findings) -> None:
        """Called before the findings are stored, which may fail."""

    def interrupted(self) -> bool:
        """Asked several times a second. If so, the trial concludes from the runs that it has."""
        return False
