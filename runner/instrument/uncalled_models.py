"""Finding the models that the script has built, and has not called yet."""

import gc
from collections.abc import Collection, Iterator

from torch import nn
from torch.nn.parameter import is_lazy

from runner.instrument.models import computes_a_score


def outermost_modules() -> list[nn.Module]:
    """All that are alive."""
    gc.collect()
    alive = [one for one in gc.get_objects() if issubclass(type(one), nn.Module)]
    alive = [module for module in alive if "_modules" in vars(module)]
    inner = {id(child) for module in alive for child in module.children()}
    return [module for module in alive if id(module) not in inner]


def uncalled(outermost: Collection[nn.Module], called: Collection[nn.Module]) -> list[str]:
    """Their classes. One that is built like a called model, as an averaged copy is, is left out."""
    weights = {id(weight) for model in called for weight in model.parameters()}
    forms = set(map(_form, called))

    def search(module: nn.Module, *, is_part: bool) -> Iterator[str]:
        own = {id(weight) for weight in module.parameters()}
        if not own or _form(module) in forms or computes_a_score(module):
            return
        if own & weights or any(_form(part) in forms for part in module.modules()):
            for child in module.children():
                yield from search(child, is_part=True)
        elif not is_part or any(True for _ in module.children()):  # not a head that was cut off
            yield type(module).__name__

    return list(dict.fromkeys(name for one in outermost for name in search(one, is_part=False)))


def _form(module: nn.Module) -> tuple[object, ...]:
    return type(module), *(None if is_lazy(w) else w.shape for w in module.parameters())
