"""How an arm differs from the code as it is written: the Change interface, and its kinds."""

import os
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from pydantic import SerializerFunctionWrapHandler, model_serializer

from runner.analysis.errors import InputError, NotApplicableError
from runner.rewriting.rewrite import Rewrite
from runner.settings import Section, ShellWords, Text, flatten

Tree = dict[str, Any]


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

    keys = ("runtime", "file", "optimize")
    runtime: (
        Literal[
            "onnxruntime",
            "exported",
            "torch_compile",
            "float16",
            "bfloat16",
            "autocast_float16",
            "autocast_bfloat16",
        ]
        | None
    ) = None
    file: Text | None = None
    """The user's own ONNX file, or for `exported` a .pt2 file."""
    optimize: bool = True

    @classmethod
    def configure(cls, variant: Tree, config: Tree, known: Collection[str]) -> None:
        runtime, file = variant.get("runtime"), variant.get("file")
        if runtime != "onnxruntime" and (
            "optimize" in variant or bool(file) != (runtime == "exported")
        ):
            raise InputError(
                "may set file only with the runtimes onnxruntime and exported, which needs it."
            )
        if variant.get("rewrites") and (file or runtime == "torch_compile"):
            raise InputError(
                "has rewrites, which cannot be put in force in "
                f"{'a file' if file else runtime}. Make the change in the source."
            )
        if runtime and config.get("stack", 1) != 1:
            raise InputError("names a runtime, which cannot be stacked. Set stack=1.")

    @model_serializer(mode="wrap")
    def _only_if_named(self, dump: SerializerFunctionWrapHandler) -> Tree:
        return dump(self) if self.runtime else {}

    @property
    def can_train(self) -> bool:
        return self.runtime not in ("onnxruntime", "exported", "float16", "bfloat16")

    def files(self) -> list[str]:
        if not self.file:
            return []
        return _onnx_files(self.file) if self.runtime == "onnxruntime" else [self.file]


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

    def settings(self) -> dict[str, str]:
        found = {"name": self.name}
        for change in self.changes:
            found |= change.model_dump(by_alias=True)
        return dict(flatten(found, "variant."))


def _onnx_files(path: str) -> list[str]:
    """The model, and the files of its larger weights. ONNX Runtime reads them from native code."""
    if not os.path.isfile(path):
        raise InputError(f"variant.file={path} is not a file.")
    try:
        import onnx
        from onnx.external_data_helper import _get_all_tensors
    except ImportError:
        raise InputError("ONNX needs onnx: pip install 'seedtrial[onnx]'") from None
    try:
        model = onnx.load(path, "protobuf", load_external_data=False)
    except Exception as error:
        raise InputError(f"variant.file={path} cannot be read as ONNX: {error}") from None
    entries = (entry for tensor in _get_all_tensors(model) for entry in tensor.external_data)
    names = sorted({entry.value for entry in entries if entry.key == "location"})
    return [path, *(os.path.join(os.path.dirname(path), name) for name in names)]
