"""Turning dropout off, where the arms split a step's items otherwise and so draw other masks."""

from collections.abc import Callable
from functools import partial
from typing import Any

from runner.patches import DROPOUTS, patch


def turn_off_dropout(heard: Callable[[float], None]) -> None:
    """`heard` is given each probability, so that the arms can still be compared in those."""

    def without(place: int, keyword: str, native: Any, /, *args: Any, **kwargs: Any) -> Any:
        probability = args[place] if len(args) > place else kwargs.get(keyword, 0.0)
        if probability and (keyword != "p" or kwargs.get("train", args[-1])):
            heard(float(probability))
        if len(args) > place:
            return native(*args[:place], 0.0, *args[place + 1 :], **kwargs)
        return native(*args, **kwargs | {keyword: 0.0})

    for name in DROPOUTS:
        patch(f"torch._VF:{name}", partial(without, 1, "p"))
    patch("torch.nn.functional:scaled_dot_product_attention", partial(without, 4, "dropout_p"))
