"""Flags for the commands, with errors in our own form."""

import argparse
import re
import textwrap
from typing import NoReturn

from runner.analysis.errors import InputError, suggest


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str | None, examples: str = "") -> None:
        examples = examples and f"\n\nexamples:\n{textwrap.indent(examples, '  ')}"
        super().__init__(
            f"seedtrial {command}",
            usage="%(prog)s [options]",
            description=f"{description}{examples}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )

    def error(self, message: str) -> NoReturn:
        if unknown := re.match(r"unrecognized arguments: (--[\w-]+)", message):
            flags = [flag for flag in self._option_string_actions if flag.startswith("--")]
            raise InputError(f"{self.prog} has no flag {unknown[1]}. {suggest(unknown[1], flags)}")
        raise InputError(f"{message}. See: {self.prog} --help")
