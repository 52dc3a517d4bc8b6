"""A command as it was typed, from which to make the command to type next."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace

from runner.analysis.report.next_step import NextStep
from runner.config.inline import FLAGS, split_command
from runner.secrets import redact

_WITH_A_VALUE = (*FLAGS, "--config-dir")
_ONLY_FOR_A_VERDICT = (
    "margin=", "require=", "max_changed=", "task.item", "task.statistic=", "out=", "export=",
    "seed=", "stop=", "budget=", "alpha=", "fresh=", "hydra/launcher=", "hydra.launcher.",
)  # fmt: skip


@dataclass(frozen=True)
class CommandLine:
    name: str = ""
    """Such as diff. A trial has none."""
    options: tuple[tuple[str, ...], ...] = ()
    """Each is a setting, or a flag with its value."""
    users_command: tuple[str, ...] = ()
    """What follows `--`."""

    @classmethod
    def parse(cls, name: str, arguments: Sequence[str]) -> "CommandLine":
        ours, users_command = split_command(arguments)
        options: list[tuple[str, ...]] = []
        words = iter(ours)
        for word in words:
            flag, equals, value = word.partition("=")
            takes_a_value = flag in _WITH_A_VALUE
            options.append(
                (flag, value if equals else next(words, "")) if takes_a_value else (word,)
            )
        return cls(name, tuple(options), tuple(users_command or ()))

    def has(self, *prefixes: str) -> bool:
        return self.without(*prefixes) != self

    def without(self, *prefixes: str) -> "CommandLine":
        kept = (option for option in self.options if not option[0].startswith(prefixes))
        return replace(self, options=tuple(kept))

    def adding(self, *words: str) -> "CommandLine":
        """Each setting among them replaces the one with its key."""
        added = {option[0].partition("=")[0]: option for option in self.parse("", words).options}
        kept = tuple(added.pop(option[0].partition("=")[0], option) for option in self.options)
        return replace(self, options=(*kept, *added.values()))

    def for_command(self, name: str) -> "CommandLine":
        """The same code and change, without the settings that say how a verdict is reached."""
        return replace(self.without(*_ONLY_FOR_A_VERDICT), name=name)

    @property
    def arguments(self) -> list[str]:
        own = [word for option in self.options for word in option]
        return [*own, "--", *self.users_command] if self.users_command else own

    def as_next_step(self, purpose: str) -> NextStep:
        return NextStep(purpose, redact(f"{self.name} {shlex.join(self.arguments)}".strip()))
