"""The plan of a trial: which arms are compared, on which seeds."""

import itertools
import math
import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import joblib
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, ValueType
from omegaconf import ListConfig

from hydra_plugins.seedtrial_sweeper import Sweep
from runner.analysis.errors import InputError, NotApplicableError
from runner.cache.fingerprints import file_fingerprint
from runner.changes import RuntimeChange
from runner.config.arguments import literal
from runner.config.arms import build_arm, compose, own_task, task_sections
from runner.config.command_line import CommandLine
from runner.config.inline import NEW_COMMAND, Inline, split_inline
from runner.config.settings import Settings, read_seeds, sweep_values
from runner.config.sweep import BUILT_IN, config_errors, extra_variants, read_sweep
from runner.modes import Mode
from runner.secrets import without_passwords
from runner.settings import parse
from runner.tasks.interface import Arm

MAX_PAIRS = 500
MAX_RUNS = 200_000
MAX_SEEDS_IN_A_BUDGET = 1000
_OF_A_RUNTIME = tuple(f"variant.{key}=" for key in RuntimeChange.keys)


@dataclass(frozen=True)
class ArmPair:
    """Two arms to compare."""

    baseline: Arm
    variant: Arm
    swept: dict[str, Any]
    """This pair's value of each swept key other than task, variant and seed."""
    optional: bool = False
    """A glob found the variant, and it is written for another task."""

    @property
    def mode(self) -> Mode:
        return self.variant.mode

    @property
    def title(self) -> str:
        """Such as "ReLU_to_SiLU against baseline on train.py", or "new.py against old.py"."""
        old, new = self.baseline, self.variant
        if old.task.title != new.task.title and new.variant.name == NEW_COMMAND:
            return f"{new.task.title} against {old.task.title}"
        if old.variant.name == new.variant.name:
            return str(new)
        return f"{new.variant.name} against {old.variant.name} on {new.task.title}"

    def skip(self, reason: str) -> "Skip":
        arm = self.variant
        return Skip(arm.variant.name, arm.task.name, arm.explain(reason), self.optional)


@dataclass(frozen=True)
class Skip:
    """A variant that does not apply to one task."""

    variant: str
    task: str
    reason: str
    optional: bool

    def __str__(self) -> str:
        return f"Skipped {self.variant} on {self.task}, where it does not apply."


@dataclass(frozen=True)
class Plan:
    pairs: tuple[ArmPair, ...]
    seeds: tuple[int, ...]
    settings: Settings
    skips: tuple[Skip, ...] = ()
    command: str = ""
    """What reproduces it."""
    sweep: Sweep | None = None
    """The config that it came from, which names the launcher. Without one it runs here."""
    config_files: dict[Path, str | None] = field(default_factory=dict)
    """The fingerprints of the user's own."""
    inline: Inline = field(default_factory=Inline)
    files: Mapping[str, bytes] = field(default_factory=dict)
    """To be kept with the verdict's own."""
    line: CommandLine = field(default_factory=CommandLine)
    """What was typed, from which the commands to run next are made."""

    @property
    def arms(self) -> list[Arm]:
        return [arm for pair in self.pairs for arm in (pair.baseline, pair.variant)]


def refuse_skips(skips: Sequence[Skip], pairs: Sequence[ArmPair]) -> None:
    """A variant may be skipped on a task only as a whole, and only if another task has it."""
    kept = {(pair.variant.variant.name, pair.variant.task.name) for pair in pairs}
    names = {name for name, _ in kept}
    for skip in skips:
        elsewhere = skip.variant in names and (skip.variant, skip.task) not in kept
        if not (elsewhere or (skip.optional and pairs)):
            raise InputError(skip.reason)


def plan_for(
    arguments: Sequence[str],
    *,
    baseline_alone: bool = False,
    evaluates: bool = False,
    may_change_nothing: bool = False,
) -> Plan:
    """With `baseline_alone`, naming no variant pairs the baseline with itself."""
    command = f"python -m runner {'evaluate ' if evaluates else ''}{shlex.join(arguments)}".strip()
    overrides, inline = split_inline(arguments)
    inline = replace(inline, may_change_nothing=may_change_nothing and bool(inline.command))
    if evaluates:
        if any(text.startswith("apply=") for text in overrides):
            raise InputError("apply= is for a trial, and evaluate trains nothing. Leave it out.")
        overrides = [*with_all_threads(overrides), "apply=evaluation"]
    plan = _make_plan(read_sweep(overrides), inline, command, baseline_alone=baseline_alone)
    return replace(plan, line=CommandLine.parse("evaluate" if evaluates else "", arguments))


def with_all_threads(overrides: Sequence[str]) -> list[str]:
    """For runs that go one at a time: each gets the threads that it would have by itself."""
    if any(text.startswith(("threads=", "hydra/launcher=", "weights=")) for text in overrides):
        return list(overrides)
    asked = os.environ.get("OMP_NUM_THREADS", "")
    threads = int(asked) if asked.isdecimal() else joblib.cpu_count(only_physical_cores=True)
    return [*overrides, f"threads={max(threads, 1)}"]


@config_errors()
def _make_plan(
    sweep: Sweep, inline: Inline, command: str = "", *, baseline_alone: bool = False
) -> Plan:
    _refuse_name_clashes(sweep)
    config_files = _read_config_files(sweep)
    config = sweep.config
    parser = OverridesParser.create(sweep.context.config_loader)
    given = {
        override.key_or_group: override for override in parser.parse_overrides(sweep.overrides)
    }
    for key in given.keys() & Settings.model_fields.keys():
        if given[key].is_sweep_override():
            raise InputError(f"{given[key].input_line} cannot be swept: a trial has one {key}.")
    settings = parse(Settings, {key: config[key] for key in Settings.model_fields})
    seed = given.pop("seed", f"range({MAX_SEEDS_IN_A_BUDGET})" if settings.budget else config.seed)
    seeds = read_seeds(list(seed) if isinstance(seed, ListConfig) else seed)
    given.pop("launcher", None)  # it configures Hydra, and no arm
    named = given.pop("variant", None)
    globbed = named is not None and named.value_type == ValueType.GLOB_CHOICE_SWEEP
    variants = _variants(named, config.hydra.runtime.choices.variant, settings)
    if globbed:
        variants = [name for name in variants if not _is_extra(name, sweep)]
        if not variants:
            raise InputError(
                "A glob leaves the runtimes and the catalogue out. Name them: see seedtrial list"
            )
    if variants and (inline.rewrites or inline.extra_args):
        flag = "--swap" if inline.rewrites else "--extra-args"
        raise InputError(
            f"{flag} makes a variant, and variant={variants[0]} names another. Give one."
        )
    if not (variants or inline.variants or baseline_alone):
        raise InputError(
            f"Name a variant to compare with {settings.baseline}: --swap OLD=NEW, --against REV, "
            "--against-command CMD, --extra-args ARGS, or one that seedtrial list shows, such as "
            "variant=chained_interp. For examples: seedtrial --help"
        )
    variants = variants or [settings.baseline]

    axes = {key: _choices(override) for key, override in given.items()}
    count = len(variants) * math.prod(map(len, axes.values()))
    if count > MAX_PAIRS or count * len(seeds) > MAX_RUNS:
        raise InputError(
            f"The sweep has {count:,} comparisons of {len(seeds):,} seeds. The limits are "
            f"{MAX_PAIRS} comparisons and {MAX_RUNS:,} variant runs."
        )
    found = [
        one
        for choice in itertools.product(*axes.values())
        for one in _pairs(
            sweep,
            dict(zip(axes, choice, strict=True)),
            given,
            variants,
            settings.baseline,
            inline,
            globbed=globbed,
        )
    ]
    pairs = [one for one in found if isinstance(one, ArmPair)]
    skips = [one for one in found if isinstance(one, Skip)]
    refuse_skips(skips, pairs)
    _refuse_unused(given, pairs)
    if any(pair.mode.is_evaluation for pair in pairs):
        seeds = seeds[:1]
    return Plan(tuple(pairs), seeds, settings, tuple(skips), command, sweep, config_files, inline)


def _pairs(
    sweep: Sweep,
    choice: Mapping[str, tuple[str, Any]],
    given: Mapping[str, Override],
    variants: Sequence[str],
    baseline_name: str,
    inline: Inline,
    *,
    globbed: bool,
) -> Iterator[ArmPair | Skip]:
    """One for each variant, at one point of the sweep: an override and its value for each key."""
    overrides = [text for text, _ in choice.values()]
    swept = {
        key: _shown(value)
        for key, (_, value) in choice.items()
        if given[key].is_sweep_override() and key != "task"
    }
    baselines: dict[str, Arm] = {}
    for name in variants:
        composed, task = compose(sweep, overrides, name), []
        own = own_task(composed)
        if own and "task" not in given:
            task = [f"task={literal(own)}"]
            if own != composed.hydra.runtime.choices.task:
                composed = compose(sweep, overrides + task, name)
        kind = composed.task.name
        if kind not in baselines:
            shared = [text for text in overrides if not text.startswith(_OF_A_RUNTIME)]
            baselines[kind] = build_arm(
                compose(sweep, shared + task, baseline_name),
                inline.against or baseline_name,
                inline.variant_file(is_baseline=True),
            )
        # The flags change the baseline's own file.
        made = inline.variants if name == baseline_name and inline.variants else {name: None}
        for own_name, args in made.items():
            try:
                added = inline.variant_file(is_baseline=False, args=args)
                variant = build_arm(composed, own_name, added)
                pair = ArmPair(baselines[kind], variant, swept, globbed and own not in (None, kind))
                if own_name != baseline_name and not inline.may_change_nothing:
                    _refuse_no_change(pair)
            except NotApplicableError as error:
                yield Skip(own_name, kind, str(error), globbed)
            else:
                yield pair


def edited_arms(plan: Plan) -> list[Arm]:
    """Those that the config files, as they are now, would no longer give."""
    if plan.sweep is None or _read_config_files(plan.sweep) == plan.config_files:
        return []
    try:
        now = _make_plan(plan.sweep, plan.inline).arms
    except InputError:
        now = []
    return [arm for arm in plan.arms if arm not in now]


def _refuse_unused(given: dict[str, Override], pairs: list[ArmPair]) -> None:
    unread = task_sections().difference(*(pair.variant.task.sections for pair in pairs))
    for key in given if pairs else ():
        if key.split(".")[0] in unread - {"stack"}:  # its usual value is accepted anywhere
            raise InputError(
                f"{given[key].input_line} would do nothing: task={pairs[0].variant.task.name} "
                "has its own model, data and recipe."
            )
    if len({pair.mode.is_evaluation for pair in pairs}) > 1:
        raise InputError("weights= holds for a whole trial; it cannot be swept with null.")


def _is_extra(name: str, sweep: Sweep) -> bool:
    own = ((folder / "variant" / f"{name}.yaml").exists() for folder in _config_folders(sweep))
    return name in extra_variants() and not any(own)


def _config_folders(sweep: Sweep) -> list[Path]:
    sources = sweep.config.hydra.runtime.config_sources
    folders = (Path(source.path) for source in sources if source.schema == "file")
    return [folder for folder in folders if folder.resolve() != BUILT_IN.resolve()]


def _read_config_files(sweep: Sweep) -> dict[Path, str | None]:
    return {
        path: file_fingerprint(path)
        for folder in _config_folders(sweep)
        for depth in range(3)
        for path in folder.glob("*/" * depth + "*.yaml")
    }


def _refuse_name_clashes(sweep: Sweep) -> None:
    """Hydra would silently take the built-in file and ignore the user's."""
    for folder in _config_folders(sweep):
        for path in folder.glob("*/*.yaml"):
            if (BUILT_IN / path.relative_to(folder)).exists():
                raise InputError(
                    f"{path} has the name of the built-in {path.parent.name} {path.stem}, "
                    "which would be used in its place. Rename the file."
                )


def _choices(override: Override) -> list[tuple[str, Any]]:
    """Each single override that this one stands for, with its value."""
    if not override.is_sweep_override():
        return [(str(override.input_line), override.value())]
    values = [getattr(value, "text", value) for value in sweep_values(override, MAX_PAIRS)]
    if not values:
        raise InputError(f"{override.input_line} matches nothing. See: seedtrial list")
    key = override.get_key_element()
    texts = [f"{key}={text}" for text in override.sweep_string_iterator()]
    if len(set(texts)) < len(texts):
        raise InputError(f"{override.input_line} names a value twice; give each once.")
    return list(zip(texts, values, strict=True))


def _shown(value: Any) -> Any:
    text = without_passwords(str(value))
    return value if text == str(value) else text


def _variants(override: Override | None, default: str, settings: Settings) -> list[str]:
    chosen = [value for _, value in _choices(override)] if override else [default]
    names = [
        str(name) for value in chosen for name in (value if isinstance(value, list) else [value])
    ]
    return [name for name in dict.fromkeys(names) if name != settings.baseline and chosen != [None]]


def _refuse_no_change(pair: ArmPair) -> None:
    old, new, name = pair.baseline.settings(), pair.variant.settings(), pair.variant.variant.name
    changed = {key for key in old | new if old.get(key) != new.get(key)} - {
        "variant.name",
        "task.own_command",
    }
    if not changed:
        raise InputError(
            f"variant={name} changes nothing: it has the same rewrites and settings as "
            f"{pair.baseline.variant.name}, so there is nothing to compare."
        )
    pair.mode.check_variant(name, changed)


def refuse_what_needs_fixed_weights(plan: Plan) -> None:
    """Some settings make sense only where no arm is trained."""
    for pair in plan.pairs:
        if plan.settings.max_changed is not None and pair.mode.trains_variant:
            raise InputError(
                "max_changed compares predictions on the same weights, and here each arm trains "
                "its own. For a trained model, use seedtrial evaluate."
            )
        trained = (
            (pair.baseline, not pair.mode.is_evaluation),
            (pair.variant, pair.mode.trains_variant),
        )
        for arm, trains in trained:
            arm.task.check_mode(arm.mode)
            if trains and (change := arm.variant.runtime) and not change.can_train:
                other = f", or autocast_{change.runtime}" if change.in_torch else ""
                raise InputError(
                    f"variant={arm.variant.name} runs only a trained model. Use seedtrial "
                    f"evaluate{other}."
                )
