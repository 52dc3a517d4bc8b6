"""Figures and settings as the differences between two runs give them."""

import math
import re
from collections.abc import Mapping
from typing import Any

_NAMES = {"lr": "the learning rate", "optimizer": "the optimizer", "function": "the function"}
_ONLY_HOW = {
    "foreach", "fused", "capturable", "differentiable", "inplace", "initial_lr", "max_lr", "min_lr",
    "decoupled_weight_decay",
}  # fmt: skip
SKIPPED_BY_A_SCALER = "a gradient scaler skipped the step"


def amount(relative: float) -> str:
    """It follows "differ"."""
    if not math.isfinite(relative):
        return "in which values are finite"
    if 0.01 <= relative < 10:
        return f"by {100 * relative:.{2 if relative < 0.995 else 3}g}%"
    size = _number(relative, 2)
    return f"by {size} times their size" if relative > 1 else f"by a relative error of {size}"


def against(own: Any, old: Any, *, digits: int = 4) -> str:
    """With as many digits as it takes to tell them apart."""
    if not (isinstance(own, float | int) and isinstance(old, float | int)) or type(own) is bool:
        return f"{own} against the baseline's {old}"
    while digits < 12 and own != old and _number(own, digits) == _number(old, digits):
        digits += 1
    return f"{_number(own, digits)} against the baseline's {_number(old, digits)}"


def factor(value: float) -> str:
    inverse = 1 / value if value else 0
    is_fraction = inverse > 1.5 and math.isclose(inverse, round(inverse), rel_tol=1e-4)
    return f"1/{round(inverse)}" if is_fraction else _number(value, 4)


def other_settings(own: Mapping[str, Any], old: Mapping[str, Any]) -> dict[str, str]:
    """A clause for each setting that both have, with other values."""
    return {
        name: f"{_NAMES.get(name, name)} is {against(own[name], old[name])}"
        for name in sorted(own, key=lambda name: name != "lr")
        if name in old and name not in _ONLY_HOW and not _is_close(own[name], old[name])
    }


def sentence(*clauses: str) -> str:
    text = ", ".join(clauses[:-1]) + (", and " if len(clauses) > 1 else "") + clauses[-1]
    return f"{text[0].upper() if text.startswith(('the ', 'its ')) else text[0]}{text[1:]}."


def _is_close(own: Any, old: Any) -> bool:
    if isinstance(own, float | int) and isinstance(old, float | int):
        return math.isclose(own, old, rel_tol=1e-6)
    if isinstance(own, tuple | list) and isinstance(old, tuple | list):
        return tuple(own) == tuple(old)
    return bool(own == old)


def _number(value: float, digits: int) -> str:
    if isinstance(value, int):
        return str(value)
    if value and abs(value) < 1e-2:
        return re.sub(r"(?<=\.\d)(\d*?)0*e-0?", r"\1e-", f"{value:.{digits - 1}e}")
    return f"{value:.{digits}g}"
