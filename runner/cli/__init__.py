"""The command line: arguments, printing and exit statuses."""

from runner.cli.dispatch import main

__all__ = ["main"]
