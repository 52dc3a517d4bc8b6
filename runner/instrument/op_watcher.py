"""Letting observers hear torch's ops, through one function mode that is on only while they do."""

import threading
from collections.abc import Callable
from typing import Any

from torch.overrides import TorchFunctionMode

from runner.analysis.tensors.torch_internals import mode_stack, push_below, set_mode_stack

Listener = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any], Any], None]
"""Is given each op's function, arguments, keyword arguments and result."""


class WatchingMode(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.listeners: list[Listener] = []
        self.is_in_an_op = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, self.is_in_an_op = kwargs or {}, True
        try:
            result = func(*args, **kwargs)
            for listener in self.listeners:
                listener(func, args, kwargs, result)
            return result
        finally:
            self.is_in_an_op = False


class OpWatcher(threading.local):
    """A listener hears the ops of the thread in which it began, as the swaps have left them."""

    def __init__(self) -> None:
        self._mode = WatchingMode()

    @property
    def listeners(self) -> list[Listener]:
        return self._mode.listeners

    def listen(self, listener: Listener, *, on: bool = True) -> None:
        mode = self._mode
        if on == (listener in mode.listeners) and (mode.listeners or mode not in mode_stack()):
            return
        mode.listeners = [one for one in mode.listeners if one != listener] + [listener] * on
        if mode.is_in_an_op:  # torch has taken the mode off the stack, and will put it back
            return
        if not mode.listeners:
            set_mode_stack([other for other in mode_stack() if other is not mode])
        elif mode not in mode_stack():
            push_below(mode)

    def stop(self) -> None:
        for listener in self._mode.listeners:
            self.listen(listener, on=False)
