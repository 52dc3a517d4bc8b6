"""How an arm differs from the code as it is written: the Change interface, and its kinds."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, ClassVar

from runner.analysis.errors import InputError, NotApplicableError
from runner.rewriting.rewrite import Rewrite
from runner.settings import Section, ShellWords, flatten

Tree = dict[str, Any]


class Change(Section):
    """One way to differ. Its fields come from the variant's file, and are in the cache key."""

    keys: ClassVar[tuple[str, ...]]
    """The keys of a variant file that belong to this kind."""

    @classmethod
    def configure(cls, variant: Tree, config: Tree, sections: Collection[str]) -> None:
        """Edit `config` before the task is built from its `sections`. May refuse."""

    def model_rewrites(self) -> tuple[Rewrite, ...]:
        """What must be in force in the model while it runs."""
        return ()


class Rewrites(Change):
    keys = ("rewrites",)
    rewrites: tuple[Rewrite, ...] = ()

    def model_rewrites(self) -> tuple[Rewrite, ...]:
        return self.rewrites


class Arguments(Change):
    """More arguments for the user's command line."""

    keys = ("args",)
    args: ShellWords = ""

    @classmethod
    def configure(cls, variant: Tree, config: Tree, sections: Collection[str]) -> None:
        if variant.get("args") and "variant_args" not in sections:
            raise NotApplicableError("adds args, which only task=script takes.")
        config["variant_args"] = variant.get("args") or ""


class TaskSettings(Change):
    """Other values for the task's settings. They enter the cache key through the task."""

    keys = ("task", "data", "model", "train")

    @classmethod
    def configure(cls, variant: Tree, config: Tree, sections: Collection[str]) -> None:
        from omegaconf import OmegaConf  # run processes have no use for it

        for key in cls.keys:
            new, old = variant.get(key, {}), config.get(key, {})
            if not isinstance(new, dict):
                raise InputError(f"has {key}: {new!r}, where keys and values belong.")
            if not new:
                continue
            if key not in ("task", *sections):
                task = config["task"]["name"]
                raise NotApplicableError(f"sets {key}, which task={task} does not use.")
            if new.get("_target_", old.get("_target_")) != old.get("_target_"):
                old = {}  # another network takes other arguments
            config[key] = OmegaConf.to_container(OmegaConf.merge(old, new))


CHANGES: tuple[type[Change], ...] = (Rewrites, Arguments, TaskSettings)


@dataclass(frozen=True)
class Variant:
    """A named set of changes. The baseline is one too, usually with none in effect."""

    name: str
    changes: tuple[Change, ...] = ()

    @property
    def rewrites(self) -> tuple[Rewrite, ...]:
        return tuple(rewrite for change in self.changes for rewrite in change.model_rewrites())

    def settings(self) -> dict[str, str]:
        found = {"name": self.name}
        for change in self.changes:
            found |= change.model_dump(by_alias=True)
        return dict(flatten(found, "variant."))
