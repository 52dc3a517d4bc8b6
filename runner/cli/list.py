"""List the variants, the tasks, and this folder's past trials with their verdicts."""

import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

import runner.conf
from runner.analysis.errors import InputError, counted
from runner.cli.console import Exit, answer, answer_json
from runner.cli.parser import Parser
from runner.store.files import FORMAT
from runner.store.trials import TrialRecord, Trials
from runner.tasks.registry import task_kinds

_TRIALS_SHOWN = 20


def main(arguments: Sequence[str]) -> Exit:
    parser = Parser("list", __doc__)
    parser.add_argument("--config-dir", type=Path, help="a folder with your own variants")
    parser.add_argument("--results", type=Path, default=".seedtrial", help="the results folder")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    options = parser.parse_args(arguments)
    if options.config_dir and not options.config_dir.is_dir():
        raise InputError(f"--config-dir {options.config_dir} is not a folder.")
    built_in = Path(runner.conf.__file__).parent
    folders = [built_in, built_in / "extra", *filter(None, [options.config_dir])]
    variants = {variant["name"]: variant for folder in folders for variant in _variants(folder)}
    listing = {
        "variants": list(variants.values()),
        "tasks": [{"name": n, "description": kind.description} for n, kind in task_kinds().items()],
        "trials": [_trial(record) for record in Trials(options.results).all()],
    }
    if options.json:
        answer_json({"format": FORMAT, **listing})
    else:
        answer("\n".join(_lines(listing)))
    return Exit.DONE


def _variants(folder: Path) -> Iterator[dict[str, Any]]:
    for path in sorted(folder.glob("variant/*.yaml")):
        try:
            content = yaml.safe_load(path.read_bytes())
        except (yaml.YAMLError, OSError):
            content = {"description": f"({path} cannot be read as YAML.)"}
        content = content if isinstance(content, dict) else {}
        task = content.get("task") if isinstance(content.get("task"), str) else None
        about = {key: content[key] for key in ("class", "removes", "needs") if key in content}
        description = str(content.get("description", ""))
        yield {"name": path.stem, "description": description, "task": task} | about


def _trial(record: TrialRecord) -> dict[str, Any]:
    return {
        "id": record.id,
        "started": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(record.started)),
        "title": record.title,
        "state": record.state.value,
        "command": record.command,
        "out": record.out,
        "comparisons": [
            c.model_dump(exclude={"pvalue", "pvalue_threshold", "margin", "support"})
            for c in record.comparisons
        ],
    }


def _lines(listing: dict[str, list[dict[str, Any]]]) -> Iterator[str]:
    for kind in ("variants", "tasks"):
        yield kind.capitalize()
        for entry in listing[kind]:
            task = f" ({note})" if (note := entry.get("task") or entry.get("class")) else ""
            yield f"  {entry['name']:<24} {entry['description']}{task}".rstrip()
        yield ""
    trials = listing["trials"]
    more = f" (the last {_TRIALS_SHOWN} of {len(trials)})" if len(trials) > _TRIALS_SHOWN else ""
    yield f"Trials{more}" if trials else "No trials in this folder yet."
    for trial in trials[-_TRIALS_SHOWN:]:
        yield f"  {trial['id']}  {trial['state']}: {trial['title']}  {trial['out']}"
        for c in trial["comparisons"]:
            gap = "" if c["gap"] is None else f"gap {c['gap']:+.2g}, "
            title = c["title"] or f"{c['variant']} on {c['task']}"
            yield f"    {title}: {c['verdict']} ({gap}{counted(c['seeds'], c['unit'])})"
