"""The part of an arm's cache key that does not depend on the machine."""

from runner.cache.code import our_code
from runner.cache.fingerprints import fingerprint
from runner.tasks.inputs import inputs_fingerprint
from runner.tasks.interface import Arm, KeySources

# Files count by their content and not their place. A direction only says how scores are read.
_NOT_IN_THE_KEY = ("task.direction", "data.root", "weights", "variant.file")


def key_settings(arm: Arm) -> dict[str, str]:
    return {key: text for key, text in arm.shown().items() if key not in _NOT_IN_THE_KEY}


def key_contents(arm: Arm, sources: KeySources) -> dict[str, str]:
    """Fingerprints of the code and the files that the arm's scores depend on."""
    may_use_rewrites = bool(arm.variant.rewrites) or arm.needs.own_process
    code = our_code(sources.hashes, with_rewrites=may_use_rewrites, cache=sources.results / "code")
    found = arm.task.cache_key(sources) | code
    settings = arm.settings()
    if hidden := [settings[key] for key in sorted(arm.masked.keys() & key_settings(arm).keys())]:
        found["hidden settings"] = fingerprint(hidden)
    if arm.task.inputs:
        found["the files of task.inputs"] = inputs_fingerprint(arm.task.input_globs, sources)
    if files := [path for change in arm.variant.changes for path in change.files()]:
        found["the variant's files"] = fingerprint([sources.hashes.of(path) for path in files])
    if arm.mode.weights:
        found["the weights file"] = str(sources.hashes.of(arm.mode.weights))
    return found
