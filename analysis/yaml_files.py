"""Reading YAML in which no key may be given twice, since the second would silently win."""

from typing import Any

import yaml


def load_yaml(content: bytes, *, as_text: bool = False) -> Any:
    """With `as_text`, every value stays a string. Raises `yaml.YAMLError`."""
    waiting, seen = [yaml.compose(content, yaml.BaseLoader)], set()
    while waiting:
        if id(node := waiting.pop()) in seen or not isinstance(node, yaml.CollectionNode):
            continue
        seen.add(id(node))
        pairs = node.value if isinstance(node, yaml.MappingNode) else []
        keys = [str(key.value).lower() for key, _ in pairs]
        if repeated := [key for key in keys if keys.count(key) > 1]:
            raise yaml.YAMLError(f"{repeated[0]} is given twice")
        waiting += [value for _, value in pairs] or node.value
    return yaml.load(content, yaml.BaseLoader if as_text else yaml.SafeLoader)
