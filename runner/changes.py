"""How an arm differs from the code as it is written: the Change interface, and its kinds."""

import os
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, ClassVar

from pydantic import SerializerFunctionWrapHandler, model_serializer

from runner.analysis.errors import InputError, NotApplicableError, suggest
from runner.rewriting.rewrite import Rewrite
from runner.runtimes.onnx_contents import files_of, has_float16
from runner.runtimes.spec import IN_TORCH, TAKE_FILES, RuntimeSpec
from runner.settings import Section, ShellWords, Text, flatten

Tree = dict[str, Any]
_OF_INT8 = ("keep_float", "per_channel", "calibration")


class Change(Section):
    """One way to differ. Its fields come from the variant's file, and are in the cache key."""

    keys: ClassVar[tuple[str, ...]]
    """The keys of a variant file that belong to this kind."""

    @classmethod
    def configure(cls, variant: Tree, config: Tree, known: Collection[str]) -> None:
        """Edit `config` before the task is built. It reads the `known` keys and sections."""

    def model_rewrites(self) -> tuple[Rewrite, ...]:
        """What must be in force in the model while it runs."""
        return ()

    def files(self) -> list[str]:
        """The files whose content is in the cache key."""
        return []


class Rewrites(Change):
    keys = ("rewrites",)
    rewrites: tuple[Rewrite, ...] = ()

    def model_rewrites(self) -> tuple[Rewrite, ...]:
        return self.rewrites


class RuntimeChange(Change):
    """Another way to run the model, with any rewrites in force."""

    keys = ("runtime", "file", "optimize", *_OF_INT8)
    runtime: Text | None = None
    """One that `runtimes/spec.py` lists, or the dotted name of the user's function."""
    file: Text | None = None
    """The user's own, in the runtime's format. For int8, an ONNX file in float."""
    optimize: bool = True
    keep_float: Text | tuple[Text, ...] = ()
    per_channel: bool = True
    calibration: ShellWords | None = None
    _calibration_file: str | None = None

    @classmethod
    def configure(cls, variant: Tree, config: Tree, known: Collection[str]) -> None:
        runtime, file = variant.get("runtime"), variant.get("file")
        if runtime and runtime not in (*IN_TORCH, *TAKE_FILES) and "." not in str(runtime):
            raise InputError(
                f"has runtime: {runtime}, which is neither a runtime nor the dotted name of your "
                f"own function. {suggest(str(runtime), (*IN_TORCH, *TAKE_FILES))}"
            )
        takers = {"file": TAKE_FILES, "optimize": TAKE_FILES[:2]} | dict.fromkeys(
            _OF_INT8, ("int8",)
        )
        for key in (k for k in takers if variant.get(k) is not None and runtime not in takers[k]):
            raise InputError(f"may set {key} only with the runtime {' or '.join(takers[key])}.")
        if runtime == "exported" and not file:
            raise InputError("has the runtime exported, which needs a .pt2 file. Set file.")
        if variant.get("rewrites") and (file or runtime == "torch_compile" or "." in str(runtime)):
            raise InputError(
                "has rewrites, which cannot be put in force in "
                f"{'a file' if file else runtime}. Make the change in the source."
            )
        if variant.get("calibration") and "task.command" not in known:
            raise InputError("is calibrated by a command, so give the evaluation as one, after --.")
        if runtime and config.get("stack", 1) != 1:
            raise InputError("names a runtime, which cannot be stacked. Set stack=1.")

    @model_serializer(mode="wrap")
    def _only_what_applies(self, dump: SerializerFunctionWrapHandler) -> Tree:
        found = {k: v for k, v in dump(self).items() if self.is_int8 or k not in _OF_INT8}
        return found if self.runtime else {}

    @property
    def can_train(self) -> bool:
        return self.in_torch and self.runtime not in ("float16", "bfloat16")

    @property
    def in_torch(self) -> bool:
        return self.runtime in IN_TORCH

    @property
    def is_int8(self) -> bool:
        return self.runtime == "int8"

    def calibrated_on(self, file: str) -> "RuntimeChange":
        found = self.model_copy()
        found._calibration_file = file
        return found

    def spec(self) -> RuntimeSpec:
        assert self.runtime
        return RuntimeSpec(
            self.runtime,
            self.file,
            self.optimize,
            bool(self.file and self._is_onnx and has_float16(self.file)),
            (self.keep_float,) if isinstance(self.keep_float, str) else self.keep_float,
            self.per_channel,
            self.calibration,
            self._calibration_file,
        )

    @property
    def _is_onnx(self) -> bool:
        return self.runtime in TAKE_FILES[:2] or str(self.file).endswith(".onnx")

    def files(self) -> list[str]:
        if not self.file:
            return []
        if not os.path.isfile(self.file):
            raise InputError(f"variant.file={self.file} is not a file.")
        stem, ending = os.path.splitext(self.file)
        weights = [f"{stem}.bin"] if ending == ".xml" else []  # OpenVINO's
        return files_of(self.file) if self._is_onnx else [self.file, *weights]


class Arguments(Change):
    """More arguments for the user's command line."""

    keys = ("args",)
    args: ShellWords = ""

    @classmethod
    def configure(cls, variant: Tree, config: Tree, known: Collection[str]) -> None:
        if variant.get("args") and "variant_args" not in known:
            raise NotApplicableError("adds args, which only a command or task=script takes.")
        config["variant_args"] = variant.get("args") or ""


class Revision(Change):
    """The user's code at a git commit, or in the working tree. It is a setting of the task."""

    keys = ()  # only --against makes one

    @classmethod
    def configure(cls, variant: Tree, config: Tree, known: Collection[str]) -> None:
        if commit := variant.get("against"):
            if "task.against" not in known:
                raise InputError(
                    "--against compares your own code. Give its command: -- python train.py"
                )
            config["task"] |= {"against": commit, "checkout": variant["checkout"]}


class Command(Change):
    """Another command altogether, for the baseline. It is a setting of the task."""

    keys = ()  # only --against-command makes one

    @classmethod
    def configure(cls, variant: Tree, config: Tree, known: Collection[str]) -> None:
        if command := variant.get("command"):
            if "task.command" not in known:
                raise InputError(
                    "--against-command is the baseline. Give the variant's command too, after --."
                )
            config["task"] |= {"command": command, "own_command": True}


class TaskSettings(Change):
    """Other values for the task's settings. They enter the cache key through the task."""

    keys = ("task", "data", "model", "train")

    @classmethod
    def configure(cls, variant: Tree, config: Tree, known: Collection[str]) -> None:
        from omegaconf import OmegaConf  # run processes have no use for it

        for key in cls.keys:
            new, old = variant.get(key, {}), config.get(key, {})
            if not isinstance(new, dict):
                raise InputError(f"has {key}: {new!r}, where keys and values belong.")
            if not new:
                continue
            if key not in ("task", *known):
                task = config["task"]["name"]
                raise NotApplicableError(f"sets {key}, which task={task} does not use.")
            if new.get("_target_", old.get("_target_")) != old.get("_target_"):
                old = {}  # another network takes other arguments
            config[key] = OmegaConf.to_container(OmegaConf.merge(old, new))


CHANGES: tuple[type[Change], ...] = (
    Rewrites,
    RuntimeChange,
    Arguments,
    Revision,
    Command,
    TaskSettings,
)


@dataclass(frozen=True)
class Variant:
    """A named set of changes. The baseline is one too, usually with none in effect."""

    name: str
    changes: tuple[Change, ...] = ()

    @property
    def rewrites(self) -> tuple[Rewrite, ...]:
        return tuple(rewrite for change in self.changes for rewrite in change.model_rewrites())

    @property
    def runtime(self) -> RuntimeChange | None:
        return next((c for c in self.changes if isinstance(c, RuntimeChange) and c.runtime), None)

    def with_runtime(self, runtime: RuntimeChange) -> "Variant":
        others = (change for change in self.changes if not isinstance(change, RuntimeChange))
        return Variant(self.name, (*others, runtime))

    def settings(self) -> dict[str, str]:
        found = {"name": self.name}
        for change in self.changes:
            found |= change.model_dump(by_alias=True)
        return dict(flatten(found, "variant."))
