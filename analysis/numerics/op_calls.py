"""One use of an op in a graph, and the rules of a target that it may fit. Imports no torch."""

import operator
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, Literal

from ..errors import InputError

_COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    ">=": operator.ge, "<=": operator.le, "==": operator.eq, "!=": operator.ne, ">": operator.gt,
    "<": operator.lt, "=": operator.eq,
}  # fmt: skip
_CONDITION = re.compile(rf"\s*(\w+)\s*({'|'.join(_COMPARISONS)})\s*['\"]?([-+\w.]+)['\"]?\s*")
SCALE = "scale"
"""Every resize has this argument: the output's size over the input's."""
Ops = dict[str, Counter[str]]
"""For each op, how often it comes from each module."""


@dataclass(frozen=True)
class OpCall:
    op: str
    place: str
    stage: Literal["written", "core", "file"]
    """Before decomposition, after it, or in an ONNX file."""
    source: str
    """The op, as it was written, that this one comes from."""
    arguments: Mapping[str, Any] = field(default_factory=dict)
    aliases: tuple[str, ...] = ()
    """torch's names for an ONNX op."""
    is_constant: bool = False
    """It depends on no input, or nothing uses it, so a written file need not hold it."""
    rank: int = 0
    """The number of axes that its `dim` counts among, if that is known."""


@dataclass(frozen=True)
class OpRule:
    op: str
    conditions: tuple[tuple[str, str, float | str], ...] = ()

    def names(self, call: OpCall) -> bool:
        return any(is_named(op, self.op) for op in (call.op, *call.aliases))

    def forbids(self, call: OpCall) -> bool:
        """One value of an argument that has several is enough."""
        return self.names(call) and all(any(each) for each in self._outcomes(call))

    def allows(self, call: OpCall) -> bool:
        return self.names(call) and all(all(each) for each in self._outcomes(call))

    def _outcomes(self, call: OpCall) -> list[list[bool]]:
        outcomes = []
        for name, sign, limit in self.conditions:
            given = call.arguments.get(name)
            values = given if isinstance(given, list | tuple) else [] if given is None else [given]
            if name.startswith("dim") and call.rank and not isinstance(limit, str):
                values = [v % call.rank - (call.rank if limit < 0 else 0) for v in values]
            comparable = (v for v in values if isinstance(v, str) == isinstance(limit, str))
            outcomes.append([_COMPARISONS[sign](value, limit) for value in comparable])
        return outcomes


def counted(calls: Iterable[OpCall], stage: str = "core") -> Ops:
    found: Ops = {}
    for call in (call for call in calls if call.stage == stage):
        found.setdefault(call.op, Counter())[call.place] += 1
    return dict(sorted(found.items()))


def read_rule(text: str) -> OpRule:
    """Such as `sqrt`, or `max_pool2d if padding > 0 and stride > 2`."""
    name, *rest = re.split(r"\s+if\s+", text.strip(), maxsplit=1)
    conditions = []
    for part in re.split(r"\s+and\s+", rest[0]) if rest else ():
        if not (match := _CONDITION.fullmatch(part)):
            raise InputError(f"cannot read {part!r}. Write, say: max_pool2d if padding > 0")
        conditions.append((match[1], match[2], _value(match[3])))
    return OpRule(_full_name(name), tuple(conditions))


def is_named(op: str, pattern: str) -> bool:
    """With or without its overload. An op that works in place has its plain name too."""
    packet = op.lower().rpartition(".")[0] if op.count(".") > 1 else op.lower()
    spellings: Sequence[str] = op.lower(), packet, packet.removesuffix("_")
    return any(fnmatchcase(spelling, pattern.lower()) for spelling in spellings)


def _value(text: str) -> float | str:
    try:
        return float({"true": "1", "false": "0"}.get(text.lower(), text))
    except ValueError:
        return text


def _full_name(name: str) -> str:
    """sqrt, aten::sqrt and torch.ops.aten.sqrt are all aten.sqrt."""
    name = re.sub(r"^torch\.(ops\.)?", "", name.strip()).replace("::", ".")
    overload = re.fullmatch(r"\w+\.(default|vec|dim\w*|Tensor\w*|Scalar\w*|int)", name)
    return name if "." in name and not overload else f"aten.{name}"
