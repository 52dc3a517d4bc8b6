"""Moving a comparison to the CPU.

On a GPU, a probe outside an op's domain ends the process, cuDNN has no backward pass for an RNN in
eval mode, and atomic sums change from one call to the next.
"""

from dataclasses import replace

from .call import Call
from .observe import Side, module_of, observe
from .pair import Pair
from .shrinking import CallErrors
from .state import copy_module
from .trace import Trace

_OTHER_KERNELS = 1000  # times the error on the CPU, which a device's own rounding stays below


def on_the_cpu(pair: Pair, call: Call) -> tuple[Pair, Call, str | None]:
    """CPU copies, if both sides run the same ops there as on their device; and a note on that."""
    tensors = (*call.inputs, *pair.state[0].values(), *pair.state[1].values())
    if not (devices := sorted({x.device.type for x in tensors} - {"cpu"})):
        return pair, call, None
    copies = Pair(*map(_copied, pair.sides))
    copied = call.with_inputs({n: x.cpu() for n, x in enumerate(call.inputs)})
    forward, on_cpu = replace(call, gradients="none"), replace(copied, gradients="none")
    there, here = _ops(pair, forward), _ops(copies, on_cpu)
    if there == here and None not in here:
        if not CallErrors.of(pair, forward).exceed(CallErrors.of(copies, on_cpu), _OTHER_KERNELS):
            note = (
                f"It was compared on CPU copies, which run the same ops. On {devices[0]}, only the "
                "outputs for the given inputs were checked, and their last bits may differ."
            )
            return copies, copied, note
    return pair, call, f"It was compared on {devices[0]}, since the sides act otherwise on a CPU."


def _copied(side: Side) -> Side:
    if (module := module_of(side)) is None:
        return side
    copy = copy_module(module).cpu()
    return copy if side is module else getattr(copy, side.__name__)


def _ops(pair: Pair, call: Call) -> list[dict[str, int] | None]:
    seen = [observe(copies, call, trace=Trace()) for copies in pair.copies]
    return [None if one.error or not one.trace else dict(one.trace.calls) for one in seen]
