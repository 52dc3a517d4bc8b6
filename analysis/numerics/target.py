"""The ops of a graph, and which of them a compiler or device can run."""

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
_WHOLE_OPS = ("seedtrial_whole.*", "seedtrial.l2norm")


@dataclass(frozen=True)
class OpCall:
    """One use of an op in a graph."""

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
    """A line of a target's list: an op's name, and any conditions on its arguments."""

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


@dataclass(frozen=True)
class Target:
    supported: tuple[OpRule, ...] | None = None
    unsupported: tuple[OpRule, ...] = ()
    whole: tuple[str, ...] = ()
    """The classes of the modules that it runs as one op."""

    def offending(self, calls: Iterable[OpCall]) -> list[OpCall]:
        """A forbidden op counts even if it would be decomposed: not every importer does that."""
        return [call for call in calls if self._refuses(call)]

    def offenders(self, calls: Iterable[OpCall]) -> Ops:
        offending = self.offending(calls)
        return dict(sorted((counted(offending, "written") | counted(offending, "core")).items()))

    def lacks(self, op: str) -> bool:
        """Whether it refuses a core op, whatever the arguments."""
        plain = op.replace("aten._", "aten.").removesuffix("_with_indices")
        call = OpCall(op, "", "core", op, aliases=(plain,))
        named = self.supported is None or any(_is_a_form_of(op, rule) for rule in self.supported)
        return not named or any(rule.forbids(call) for rule in self.unsupported)

    def _refuses(self, call: OpCall) -> bool:
        if self.whole and any(is_named(call.op, name) for name in _WHOLE_OPS):
            return False
        if any(rule.forbids(call) for rule in self.unsupported):
            return True
        if self.supported is None or call.stage == "written":
            return False
        names = {call.op, *call.aliases} if call.stage == "file" else ()
        unconditional = (r for r in self.supported if not r.conditions)
        if any(_is_a_form_of(name, rule) for rule in unconditional for name in names):
            return False
        return not any(rule.allows(call) for rule in self.supported)


def _is_a_form_of(op: str, rule: OpRule) -> bool:
    """`op` has no overload, and the rule may."""
    return is_named(op, ".".join(rule.op.split(".")[:2]))
