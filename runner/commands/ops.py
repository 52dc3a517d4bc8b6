"""List the core ATen ops that each arm lowers to, and those that a target cannot run."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from runner.analysis.errors import listed
from runner.analysis.numerics.difference import FORMAT
from runner.analysis.numerics.target import read_target
from runner.commands.inspecting import heading, inspect_pairs, plan_for
from runner.commands.parser import Parser
from runner.config.schema import Rewrite
from runner.config.sweep import BUILT_IN
from runner.console import answer, answer_json
from runner.exits import Exit

_KNOWN_BUGS = ("batchnorm_invstd_as_var", "clip_misordered")
_MODULES_SHOWN = 4


def main(arguments: Sequence[str]) -> Exit:
    parser = Parser("ops", __doc__)
    parser.add_argument("settings", nargs="*", help="a trial's settings: variant=NAME ...")
    parser.add_argument("--config-dir", help="a folder with your own variants")
    parser.add_argument("--target", type=Path, help="a YAML list of supported or unsupported ops")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    options = parser.parse_intermixed_args(arguments)
    folder = ["--config-dir", options.config_dir] * bool(options.config_dir)
    plan = plan_for([*options.settings, *folder], baseline_alone=True)
    target = read_target(options.target) if options.target else None
    found = inspect_pairs(plan, "ops", target=target, remedies=dict(_remedies()))
    if options.json:
        answer_json({"format": FORMAT} | (found[0] if len(found) == 1 else {"variants": found}))
    else:
        answer("\n\n\n".join("\n".join(_lines(one)) for one in found))
    return Exit.NOT_MET if any(one["unsupported"] for one in found) else Exit.DONE


def _remedies() -> Iterator[tuple[str, tuple[Rewrite, ...]]]:
    for path in sorted(BUILT_IN.glob("variant/*.yaml")):
        rewrites = yaml.safe_load(path.read_text()).get("rewrites", [])
        if len(rewrites) == 1 and path.stem not in _KNOWN_BUGS:
            yield path.stem, (Rewrite.model_validate(rewrites[0]),)


def _lines(found: dict[str, Any]) -> Iterator[str]:
    old, new = found["ops"]["baseline"], found["ops"]["variant"]
    width = max(map(len, old | new), default=0)
    yield from (heading(found), "", f"{'Core ATen op':<{width}}  baseline  variant  from")
    for op in sorted(old | new):
        counts = [sum(arm.get(op, {}).values()) for arm in (old, new)]
        yield f"{op:<{width}}  {counts[0]:>8}  {counts[1]:>7}  {_modules(new.get(op) or old[op])}"
    if found["baseline"] != found["variant"]:
        yield ""
        for change in ("added", "removed"):
            yield f"{change.capitalize()}:" + " nothing" * (not found[change])
            yield from (f"  {op} in {_modules(places)}" for op, places in found[change].items())
    if found["unsupported"] is not None:
        yield ""
        yield "The target cannot run:" if found["unsupported"] else "The target can run every op."
        for offender in found["unsupported"]:
            remedy = "no built-in variant removes it"
            for key, verb in (("reduced_by", "partly removed"), ("removed_by", "removed")):
                if offender[key]:
                    remedy = f"{verb} by {' or '.join(offender[key])}"
            for name, ops in offender["at_the_price_of"].items():
                remedy += f" (but {name} brings {', '.join(ops)})"
            yield f"  {offender['op']} in {_modules(offender['modules'])}: {remedy}"


def _modules(places: Mapping[str, int]) -> str:
    return listed(list(places), _MODULES_SHOWN)
