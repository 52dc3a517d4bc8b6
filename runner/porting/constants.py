"""Computing beforehand the part of a graph that depends on no input."""

import operator
from typing import Any

import torch
from torch import fx


def fold_constants(module: fx.GraphModule) -> None:
    """In place. No op of the graph may write to a tensor."""
    values: dict[fx.Node, Any] = {}
    for node in module.graph.nodes:
        if node.op == "get_attr":
            values[node] = operator.attrgetter(node.target)(module)
        elif node.op == "call_function" and values.keys() >= set(node.all_input_nodes):
            if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
                args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
                values[node] = node.target(*args, **kwargs)
    for node in [node for node in values if "_assert" in str(node.target)]:
        module.graph.erase_node(node)  # it has just passed, and would keep its inputs alive
        del values[node]
    for node, value in values.items():
        is_needed = not values.keys() >= node.users.keys()
        if node.op == "call_function" and is_needed and isinstance(value, torch.Tensor):
            module.register_buffer(name := f"folded_{node.name}", value.detach().clone())
            with module.graph.inserting_before(node):
                node.replace_all_uses_with(module.graph.get_attr(name))
    module.graph.eliminate_dead_code()
    module.recompile()
