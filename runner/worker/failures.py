"""An exception, as the words that a user needs."""

import traceback

import torch

from runner.analysis.errors import InputError
from runner.record.secrets import redact
from runner.worker.orders import Failure

_MAX_CHARACTERS = 6000


def as_failure(error: BaseException) -> Failure:
    if isinstance(error, InputError):
        return Failure(redact(str(error)), refused=True)
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate" in str(error):
        return Failure(
            "Out of memory. Lower workers, stack, train.batch_size or train.crop, or use "
            "size=small; finished runs are kept.",
            refused=False,
        )
    text = redact("".join(traceback.format_exception(error)))[-_MAX_CHARACTERS:].rstrip()
    if "view size is not compatible" in text:
        text += "\nIf view() fails on a channels-last tensor, set train.channels_last=false."
    return Failure(text, refused=False)
