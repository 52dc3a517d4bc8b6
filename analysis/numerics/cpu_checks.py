"""Keeping a probe outside an op's domain away from the GPU, where it would end the process.

The sides are compared on their own device. If one has an op that can assert there, each call is
first tried on a CPU copy, where such an op only raises.
"""

from dataclasses import replace

from .call import Call
from .observe import Copies, Side, module_of, observe
from .pair import Pair
from .state import copy_module
from .trace import Trace


def devices_of(pair: Pair, call: Call) -> list[str]:
    """The kinds, other than the CPU."""
    tensors = (*call.inputs, *pair.state[0].values(), *pair.state[1].values())
    return sorted({x.device.type for x in tensors} - {"cpu"})


def with_cpu_checks(pair: Pair, call: Call) -> Pair | None:
    """The pair, if it is safe to probe. None if it needs such checks, and cannot run on a CPU."""
    if pair.on_cpu or not devices_of(pair, call):
        return pair
    call = replace(call, gradients="none")
    traces = (observe(copies, call, trace=Trace()).trace for copies in pair.copies)
    if not any(trace and trace.may_assert for trace in traces):
        return pair
    if (old := _cpu_copy(pair.reference, call)) is None:
        return None
    new = _cpu_copy(pair.candidate, call)  # a hand-written kernel has none
    return replace(pair, on_cpu=(old, old if new is None else new))


def _cpu_copy(side: Side, call: Call) -> Side | None:
    if (module := module_of(side)) is not None:
        copy = copy_module(module).cpu()
        side = copy if side is module else getattr(copy, side.__name__)
    return None if observe(Copies(side), call.on_cpu()).error else side
