"""The list of observers, and putting the tap into a process that has imported torch."""

from pkgutil import resolve_name

import torch

from runner.analysis.errors import InputError
from runner.analysis.tensors.torch_internals import check_version
from runner.instrument import ranks
from runner.instrument.events import Observer
from runner.instrument.lockstep.baseline import Baseline
from runner.instrument.lockstep.variant import Variant
from runner.instrument.spec import RunSpec
from runner.instrument.tap import Tap

_OBSERVERS = (
    "samples:Sampler",
    "random_draws:RandomDraws",
    "outputs:Outputs",
    "fingerprints:Fingerprints",
    "scored_items:ScoredItems",
    "other_runtimes:OtherRuntimes",
    "divergence:Divergence",
    "learning:Learning",
    "losses:LossValues",
    "audit:SwapAudit",
    "first_steps:FirstSteps",
    "sources:LoadedSources",
    "conditions:Conditions",
    "code_run:CodeRun",
)
OBSERVERS: list[type[Observer]] = [
    resolve_name(f"runner.instrument.observers.{name}") for name in _OBSERVERS
]


def install(spec: RunSpec) -> Tap:
    try:
        check_version()
    except InputError as error:
        spec.refuse(error)
    torch.backends.cudnn.deterministic = True
    if spec.lockstep and not spec.lockstep.is_baseline:
        ranks.move_to_free_ports(spec.folder)
    else:
        ranks.take_turns_on_ports(spec.folder)
    tap = Tap(spec)
    tap.install([*OBSERVERS, Baseline, Variant])
    return tap
