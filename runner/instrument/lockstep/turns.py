"""Arms that do not fit on one GPU together take turns, and wait with their tensors on the host."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from runner.analysis.tensors.torch_internals import is_plain
from runner.instrument.lockstep.channel import wait_for_other_arm
from runner.instrument.lockstep.settings import Lockstep


def hand_over(settings: Lockstep, step: int, *, waits: bool = True) -> None:
    """The baseline calls it after a step, and the variant before it."""
    if not settings.takes_turns:
        return
    given, wanted = (f"turn-{step}-variant", f"turn-{step + 1}-baseline")
    if not settings.is_baseline:
        given, wanted = f"turn-{step}-baseline", given
    with _off_the_gpu(returns=waits):
        (settings.folder / given).touch()
        if waits:
            wait_for_other_arm(settings, (settings.folder / wanted).exists)
    (settings.folder / f"turn-{step - 2}-{given.rpartition('-')[2]}").unlink(missing_ok=True)


@contextmanager
def _off_the_gpu(*, returns: bool) -> Iterator[None]:
    """Each storage is emptied and filled again in place, so its tensors and views stay valid."""
    if not torch.cuda.is_initialized():
        yield
        return
    tensors = [x for x in gc.get_objects() if issubclass(type(x), Tensor) and is_plain(x)]
    tensors += [x.grad for x in tensors if x.is_leaf and x.grad is not None and is_plain(x.grad)]
    storages = {s.data_ptr(): s for s in (x.untyped_storage() for x in tensors if x.is_cuda)}
    copies = [(s, s.cpu()) for s in storages.values() if s.nbytes() and s.resizable()]
    for storage, _ in copies:
        storage.resize_(0)
    torch.cuda.empty_cache()
    yield
    for storage, copy in copies if returns else ():
        storage.resize_(copy.nbytes())
        storage.copy_(copy)
