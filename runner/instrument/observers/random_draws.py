"""Whether an evaluation depends on random numbers, and so might score otherwise on another seed.

Initial weights that a checkpoint replaces do not count, nor does the seed that a data loader draws
for workers that then draw nothing. Nor does what the code draws from its own seed outside a model.
"""

import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils.data import dataloader
from torch.utils.data._utils import fetch, worker

from runner.cache.recording import unrecorded
from runner.instrument import seeding
from runner.instrument.patching import wrap
from runner.instrument.spec import SAMPLES, RunSpec
from runner.tasks.command.details import DREW

_INITIALISERS = (
    "uniform_", "normal_", "trunc_normal_", "kaiming_uniform_", "kaiming_normal_",
    "xavier_uniform_", "xavier_normal_", "orthogonal_",
)  # fmt: skip
_STATES: dict[str, Callable[[], object]] = {
    "random": random.getstate,
    "numpy.random": lambda: _numpy_state(np.random.get_state()),
    "torch": lambda: _torch_state(),
}


class Draws:
    def __init__(self, spec: RunSpec) -> None:
        self._spec, self._drew = spec, ""
        self._expected = {library: _STATES[library]() for library in _STATES}
        """Of the generators that the code has not seeded itself."""
        if (seed := seeding.given.get("random")) is not None:  # it may have drawn before torch came
            self._expected["random"] = random.Random(seed).getstate()
        if (seed := seeding.given.get("numpy.random")) is not None:
            self._expected["numpy.random"] = _numpy_state(np.random.RandomState(seed).get_state())
        self._initial: set[bytes] = set()
        self._excusing, self._turns = False, 0

    def install(self) -> None:
        wrap(random, "seed", partial(self._seed, "random"))
        wrap(np.random, "seed", partial(self._seed, "numpy.random"))
        for owner in (torch, torch.random):
            wrap(owner, "manual_seed", partial(self._seed, "torch"))
        wrap(torch, "seed", self._from_the_system)
        wrap(np.random, "default_rng", self._from_the_system)
        wrap(torch, "multinomial", self._sample)
        wrap(Tensor, "multinomial", self._sample)
        for name in _INITIALISERS:
            wrap(nn.init, name, self._initialise)
        wrap(dataloader._BaseDataLoaderIter, "__init__", self._excuse)
        for kind in (fetch._MapDatasetFetcher, fetch._IterableDatasetFetcher):
            wrap(kind, "fetch", self._fetch)

    def new_model(self, model: nn.Module) -> None:
        for name, weight in model.named_parameters() if self._initial else ():
            if _first_values(weight) in self._initial:
                self._found(f"the weight {name} keeps its random initial value")
                return

    @contextmanager
    def in_a_model(self) -> Iterator[None]:
        with self._another_stream():
            before = None if self._drew else _states()
            yield
            if before and before != _states():
                self._found("the model draws them, as with dropout left on")

    def check(self) -> None:
        if not (self._drew or worker.get_worker_info()):
            with torch._C.DisableTorchFunction():
                if any(_STATES[library]() != state for library, state in self._expected.items()):
                    self._found("as for a shuffle, a sample of items or noise")

    def _found(self, how: str) -> None:
        if not self._drew or (how == SAMPLES and self._drew != SAMPLES):
            self._drew = how
            with unrecorded(), suppress(OSError):
                self._spec.folder.new_file(DREW).write_text(how)

    @contextmanager
    def _another_stream(self) -> Iterator[None]:
        """In a repeat, dropout and sampling must differ even if the code fixes its seed."""
        if not self._spec.is_repeat:
            yield
            return
        self._turns += 1
        gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
        with torch.random.fork_rng(gpus):
            for generator in (torch.default_generator, *torch.cuda.default_generators):
                generator.manual_seed(self._spec.seed * 1_000_003 + self._turns)
            yield

    def _seed(self, library: str, native: Any, *args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(2).f_globals.get("__name__")
        if caller == worker.__name__ or worker.get_worker_info():
            return native(*args, **kwargs)
        self.check()
        self._expected.pop(library, None)
        return self._from_the_system(native, *args, **kwargs)

    def _from_the_system(self, native: Any, *args: Any, **kwargs: Any) -> Any:
        if all(value is None for value in (*args, *kwargs.values())):
            self._found("from a generator that no seed reaches")
        return native(*args, **kwargs)

    def _sample(self, native: Any, *args: Any, **kwargs: Any) -> Any:
        self._found(SAMPLES)
        with self._another_stream():
            return native(*args, **kwargs)

    def _initialise(self, native: Any, *args: Any, **kwargs: Any) -> Any:
        tensor = self._excuse(native, *args, **kwargs)
        if "torch" in self._expected and (values := _first_values(tensor)):
            self._initial.add(values)
        return tensor

    def _excuse(self, native: Any, *args: Any, **kwargs: Any) -> Any:
        if self._drew or self._excusing or "torch" not in self._expected:
            return native(*args, **kwargs)
        if _torch_state() != self._expected["torch"]:
            self.check()
        self._excusing = True
        try:
            return native(*args, **kwargs)
        finally:
            self._excusing, self._expected["torch"] = False, _torch_state()

    def _fetch(self, native: Any, *args: Any) -> Any:
        """A worker's seeds follow torch's generator in the main process."""
        if self._drew or "torch" not in self._expected or not worker.get_worker_info():
            return native(*args)
        before = _states()
        batch = native(*args)
        if _states() != before:
            self._found("its data loader's workers do")
        return batch


def _states() -> list[object]:
    return [state() for state in _STATES.values()]


def _numpy_state(state: Any) -> object:
    return state[1].tobytes(), *state[2:]


def _torch_state() -> object:
    with torch._C.DisableTorchFunction():
        offsets = [generator.get_offset() for generator in torch.cuda.default_generators]
        return torch.get_rng_state().numpy().tobytes(), sum(offsets)


def _first_values(weight: Any) -> bytes:
    """Rounded, so that a cast does not hide them. Empty if they do not look random."""
    if type(weight) not in (Tensor, nn.Parameter) or is_lazy(weight) or weight.is_meta:
        return b""
    with torch._C.DisableTorchFunction():
        values = weight.detach().flatten()[-6:].cpu().bfloat16().float()
        return values.numpy().tobytes() if values.all() and len(values) > 1 else b""
