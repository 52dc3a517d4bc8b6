"""Whether an evaluation depends on random numbers, and so might score otherwise on another seed.

Initial weights that a checkpoint replaces do not count, nor does the seed that a data loader draws
for workers that then draw nothing. Nor does what the code draws from its own seed outside a model.
"""

import json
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
from torch.utils.data import get_worker_info

from runner.analysis.tensors.gpus import gpus_in_use
from runner.analysis.tensors.torch_internals import is_making_a_graph, modes_off
from runner.cache.recording import unrecorded
from runner.cache.run_folder import DRAWS
from runner.instrument import seeding
from runner.instrument.events import Call, Observer
from runner.instrument.spec import SAMPLES, RunSpec
from runner.patches import INITIALISERS, patch

_STATES: dict[str, Callable[[], object]] = {
    "random": random.getstate,
    "numpy.random": lambda: _numpy_state(np.random.get_state()),
    "torch": lambda: _torch_state(),
}


class RandomDraws(Observer):
    @classmethod
    def is_wanted(cls, spec: RunSpec) -> bool:
        return spec.evaluation is not None

    def start(self) -> None:
        self._drew = ""
        self._expected = {library: _STATES[library]() for library in _STATES}
        """Of the generators that the code has not seeded itself."""
        if (seed := seeding.given.get("random")) is not None:  # it may have drawn before torch came
            self._expected["random"] = random.Random(seed).getstate()
        if (seed := seeding.given.get("numpy.random")) is not None:
            self._expected["numpy.random"] = _numpy_state(np.random.RandomState(seed).get_state())
        self._initial: set[bytes] = set()
        self._excusing, self._turns = False, 0
        for library, name in seeding.SEED_FUNCTIONS.items():
            patch(name, partial(self._seed, library))
        patch("torch:seed", self._from_the_system)
        patch("numpy.random:default_rng", self._from_the_system)
        patch("torch:multinomial", self._sample)
        patch("torch:Tensor.multinomial", self._sample)
        for name in INITIALISERS:
            patch(f"torch.nn.init:{name}", self._initialise)
        patch("torch.utils.data.dataloader:_BaseDataLoaderIter.__init__", self._excuse)
        for kind in ("Map", "Iterable"):
            patch(f"torch.utils.data._utils.fetch:_{kind}DatasetFetcher.fetch", self._fetch)

    def new_model(self, model: nn.Module, weights_before_swaps: set[Tensor]) -> None:
        for name, weight in model.named_parameters() if self._initial else ():
            if _first_values(weight) in self._initial:
                self._found("draws_initial_weight", name)
                return

    def around_call(self, call: Call, compute: Callable[[], Any]) -> Any:
        if is_making_a_graph():
            return compute()
        with self._another_stream():
            before = None if self._drew else _states()
            returned = compute()
            if before and before != _states():
                self._found("draws_in_model")
        return returned

    def at_exit(self) -> None:
        self._check()

    def _found(self, code: str, *values: str) -> None:
        """In a file of its own, since a data loader's worker makes no report."""
        if not self._drew or (code == SAMPLES and self._drew != SAMPLES):
            self._drew = code
            with unrecorded(), suppress(OSError):
                self.spec.folder.new_file(DRAWS).write_text(json.dumps([code, *values]))

    def _check(self) -> None:
        if not (self._drew or get_worker_info()):
            with modes_off():
                if any(_STATES[library]() != state for library, state in self._expected.items()):
                    self._found("draws_outside_model")

    @contextmanager
    def _another_stream(self) -> Iterator[None]:
        """In a repeat, dropout and sampling must differ even if the code fixes its seed."""
        if not (self.spec.evaluation and self.spec.evaluation.is_repeat):
            yield
            return
        self._turns += 1
        with torch.random.fork_rng(gpus_in_use()):
            for generator in (torch.default_generator, *_gpu_generators()):
                generator.manual_seed(self.spec.seed * 1_000_003 + self._turns)
            yield

    def _seed(self, library: str, native: Any, /, *args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(2).f_globals.get("__name__")
        if caller == get_worker_info.__module__ or get_worker_info():
            return native(*args, **kwargs)
        self._check()
        self._expected.pop(library, None)
        return self._from_the_system(native, *args, **kwargs)

    def _from_the_system(self, native: Any, /, *args: Any, **kwargs: Any) -> Any:
        if all(value is None for value in (*args, *kwargs.values())):
            self._found("draws_unseeded")
        return native(*args, **kwargs)

    def _sample(self, native: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._found(SAMPLES)
        with self._another_stream():
            return native(*args, **kwargs)

    def _initialise(self, native: Any, /, *args: Any, **kwargs: Any) -> Any:
        tensor = self._excuse(native, *args, **kwargs)
        if "torch" in self._expected and (values := _first_values(tensor)):
            self._initial.add(values)
        return tensor

    def _excuse(self, native: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._drew or self._excusing or "torch" not in self._expected:
            return native(*args, **kwargs)
        if _torch_state() != self._expected["torch"]:
            self._check()
        self._excusing = True
        try:
            return native(*args, **kwargs)
        finally:
            self._excusing, self._expected["torch"] = False, _torch_state()

    def _fetch(self, native: Any, *args: Any) -> Any:
        """A worker's seeds follow torch's generator in the main process."""
        if self._drew or "torch" not in self._expected or not get_worker_info():
            return native(*args)
        before = _states()
        batch = native(*args)
        if _states() != before:
            self._found("draws_in_workers")
        return batch


def _states() -> list[object]:
    return [state() for state in _STATES.values()]


def _numpy_state(state: Any) -> object:
    return state[1].tobytes(), *state[2:]


def _gpu_generators() -> list[torch.Generator]:
    return [torch.cuda.default_generators[gpu] for gpu in gpus_in_use()]


def _torch_state() -> object:
    with modes_off():
        offsets = [generator.get_offset() for generator in _gpu_generators()]
        return torch.get_rng_state().numpy().tobytes(), sum(offsets)


def _first_values(weight: Any) -> bytes:
    """Rounded, so that a cast does not hide them. Empty if they do not look random."""
    if type(weight) not in (Tensor, nn.Parameter) or is_lazy(weight) or weight.is_meta:
        return b""
    with modes_off():
        values = weight.detach().flatten()[-6:].cpu().bfloat16().float()
        return values.numpy().tobytes() if values.all() and len(values) > 1 else b""
