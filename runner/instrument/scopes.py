"""Keeping a rewrite's `where` and `except` with the modules that they name.

A pattern is matched against the names in the first model in which it finds anything. That model's
modules then keep those names for it: in a wrapper, in a copy, and in a new model of its layout.
"""

from collections.abc import Callable, Mapping
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn
from torch.optim.swa_utils import AveragedModel

from runner.analysis.numerics.difference import ROOT
from runner.analysis.tensors.torch_internals import (
    all_weights,
    children,
    is_compiled,
    name_as_written,
    own_weights,
    running_modules,
)
from runner.analysis.tensors.values import same_values
from runner.cache.fingerprints import fingerprint
from runner.cache.run_folder import RunFolder
from runner.instrument.holders import Holders
from runner.instrument.models import has_weights
from runner.rewriting.places import is_within, names_of, set_names
from runner.rewriting.replacements import is_replacement
from runner.rewriting.swaps import Swaps

Names = dict[nn.Module, str]


class Scopes:
    def __init__(
        self,
        swaps: Swaps,
        holders: Holders,
        folder: RunFolder,
        is_left_untrained: Callable[[nn.Module, nn.Module], bool],
    ) -> None:
        self._swaps, self._holders, self._folder = swaps, holders, folder
        self._is_left_untrained = is_left_untrained
        rewrites = [swap.rewrite for swap in swaps.all]
        self.patterns = [*{p: None for one in rewrites for p in (*one.limited_to, *one.left_out)}]
        self.layouts_named = 0
        """When this grows, a model that was called before may have more names."""
        self._named: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()
        """The layout of each module that has names."""

    def name(self, model: nn.Module, *, may_be_unfinished: bool) -> None:
        """For a model that is about to be called.

        Before any training, a part of it may have been called by itself, as to learn a shape.
        """
        self._swaps.separate_shared_layers(model)
        layouts = self._layouts(model) if self.patterns else {}
        for pattern in self.patterns:
            names = self._inherited(model, pattern, layouts)
            own = _paths(model)
            grows = may_be_unfinished and any(own_weights(m) for m in own if m not in names)
            own = {
                m: path
                for m, path in own.items()
                if m not in names or (grows and is_within(path, pattern))
            }
            if _matches(own, pattern):
                self._remember(pattern, layouts[model])
                names |= own
            elif not names:
                names = self._in_wrapped_copy(model, pattern) or self._in_holder(model, pattern)
            self._give(names, pattern, layouts)

    def name_if_known(self, model: nn.Module, state: Mapping[str, Any]) -> None:
        """For a module that is being given weights, and may be taken apart before it is called."""
        self._swaps.separate_shared_layers(model)
        layouts = self._layouts(model) if self.patterns else {}
        for pattern in self.patterns:
            names = self._inherited(model, pattern, layouts)
            names = names or self._like_a_part(model, pattern, layouts[model], state)
            self._give(names, pattern, layouts)

    def name_unregistered(self, module: nn.Module) -> None:
        """A layer that is made inside a forward, or kept in a list, lies in the running module."""
        if self.patterns and not names_of(module):
            names = next(filter(None, map(names_of, running_modules())), {})
            set_names(module, {pattern: _joined(name, "_") for pattern, name in names.items()})

    def _inherited(self, model: nn.Module, pattern: str, layouts: Names) -> Names:
        """The names that its modules have already, or get from an original or a known layout."""
        names: Names = {}
        for module in model.modules():  # a parent comes before its children
            original = self._holders.original(module)
            if (name := names_of(module).get(pattern)) is not None:
                names[module] = name
            elif original is not None and pattern in names_of(original):
                names[module] = names_of(original)[pattern]
            elif (
                module not in names
                and children(module)
                and self._is_known(pattern, layouts[module])
            ):
                names[module] = ROOT
            for key, child in children(module).items() if module in names else ():
                if child is not None:
                    names.setdefault(child, _joined(names[module], key))
        return names

    def _of_untrained_copies(self, names: Names, pattern: str) -> Names:
        """A model may hold its own average. A trained copy, such as a decoder, is a site apart."""
        found: Names = {}
        for copy, name in names.items():
            original = self._holders.original(copy)
            if original is None or original not in names or pattern in names_of(copy):
                continue
            is_average = any(isinstance(m, AveragedModel) for m in self._holders.above(copy))
            is_untrained = has_weights(copy) and self._is_left_untrained(copy, original)
            fact = f"for {pattern}, {name} follows {names[original]}"
            if is_average or is_untrained or self._folder.has_mark(fact):
                self._folder.mark(fact)  # a model that is only scored has no optimizer to go by
                follows = _paths(copy, names[original])
                found |= {m: path for m, path in follows.items() if is_within(path, pattern)}
        return found

    def _in_wrapped_copy(self, model: nn.Module, pattern: str) -> Names:
        """An average may be called before its model is, or be loaded without it."""
        for child in model.children():
            if self._holders.is_copy(child) and all_weights(child) == all_weights(model):
                if _matches(names := _paths(child), pattern):
                    return names
        return {}

    def _in_holder(self, called: nn.Module, pattern: str) -> Names:
        """The script may call a model's parts, or put them in another, before the whole."""
        inside = set(called.modules())
        holders = (holder for part in called.modules() for holder in self._holders.above(part))
        for holder in dict.fromkeys(holder for holder in holders if holder not in inside):
            names, layout = _paths(holder), self._layouts(holder)[holder]
            is_free = _matches(names, pattern) and not any(pattern in names_of(m) for m in names)
            if is_free or self._is_known(pattern, layout):
                self._remember(pattern, layout)
                return names
        return {}

    def _like_a_part(
        self, module: nn.Module, pattern: str, layout: str, state: Mapping[str, Any]
    ) -> Names:
        """The weights may be those of one part of a model, such as its encoder."""
        for part in [m for m, own in self._named.items() if own == layout]:
            weights = dict(part.named_parameters()) if pattern in names_of(part) else {}
            if weights and all(n in state and same_values(w, state[n]) for n, w in weights.items()):
                return _paths(module, names_of(part)[pattern])
        return {}

    def _give(self, names: Names, pattern: str, layouts: Names) -> None:
        for module, name in (names | self._of_untrained_copies(names, pattern)).items():
            set_names(module, names_of(module) | {pattern: name})
            if module in layouts:
                self._named[module] = layouts[module]

    def _remember(self, pattern: str, layout: str) -> None:
        """Another process of the run may load this model and score it."""
        if not self._is_known(pattern, layout):
            self.layouts_named += 1
            self._folder.mark(f"{pattern} names {layout}")

    def _is_known(self, pattern: str, layout: str) -> bool:
        return self._folder.has_mark(f"{pattern} names {layout}")

    def _layouts(self, model: nn.Module) -> Names:
        """For each module, a fingerprint of the names and shapes in it, which no swap changes."""
        found: Names = {}

        def layout(module: nn.Module) -> str:
            if module not in found:
                found[module] = ""  # a module may hold its own parent
                parts = [(k, layout(c)) for k, c in children(module).items() if c is not None]
                shapes = [list(w.shape) for w in own_weights(module) if not nn.parameter.is_lazy(w)]
                own = fingerprint("swapped" if self._is_swapped(module) else [parts, shapes])
                found[module] = parts[0][1] if is_compiled(module) else own
            return found[module]

        layout(model)
        return found

    def _is_swapped(self, module: nn.Module) -> bool:
        return any(
            isinstance(module, swap.target) or is_replacement(module, swap.rewrite)
            for swap in self._swaps.all
            if swap.is_module
        )


def _paths(model: nn.Module, name: str = ROOT) -> Names:
    return {module: _joined(name, path) for path, module in model.named_modules()}


def _joined(name: str, path: str) -> str:
    parts = ("" if name == ROOT else name, name_as_written(path))
    return ".".join(filter(None, parts)) or ROOT


def _matches(names: Names, pattern: str) -> bool:
    return any(is_within(name, pattern) for name in names.values())
