"""A loader that overrides PyYAML's undocumented steps, as they are from 6.0 to 6.0.5."""

import contextlib
from collections.abc import Hashable

import yaml

MAX_DEPTH = 50
_MAX_VALUES = 1_000_000  # with each alias counted as what it stands for
MAX_CHARACTERS = 2**24  # likewise


class StrictLoader(yaml.SafeLoader):
    """Refuses a key that is given twice, and a document that would fill the memory."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = 0
        self._extents: dict[int, tuple[int, int]] = {}  # by node: values, and levels of nesting
        self._characters: dict[int, int] = {}

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        event = self.peek_event()

        def refuse(problem: str) -> yaml.YAMLError:
            return yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)

        too_deep = f"it nests more than {MAX_DEPTH} levels deep"
        if self._depth > MAX_DEPTH:
            raise refuse(too_deep)
        self._depth += 1
        node = super().compose_node(parent, index)
        assert node is not None
        self._depth -= 1
        if not isinstance(event, yaml.AliasEvent):
            children = [] if isinstance(node, yaml.ScalarNode) else node.value
            if isinstance(node, yaml.MappingNode):
                children = [part for pair in children for part in pair]
            inner = [self._extents[id(child)] for child in children]
            levels = max((levels + 1 for _, levels in inner), default=0)
            self._extents[id(node)] = 1 + sum(values for values, _ in inner), levels
            own = len(node.value) if isinstance(node, yaml.ScalarNode) else 0
            self._characters[id(node)] = own + sum(self._characters[id(c)] for c in children)
        elif id(node) not in self._extents:
            raise refuse(f"the alias *{event.anchor} contains itself")
        values, levels = self._extents[id(node)]
        if levels > MAX_DEPTH:
            raise refuse(too_deep)
        if values > _MAX_VALUES:
            raise refuse(f"it expands to more than {_MAX_VALUES:,} values")
        if self._characters[id(node)] > MAX_CHARACTERS:
            raise refuse(f"it expands to more than {MAX_CHARACTERS:,} characters")
        return node

    def construct_mapping(
        self, node: yaml.MappingNode, deep: bool = False
    ) -> dict[Hashable, object]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"the key '{key.value}' is given twice", problem_mark=key.start_mark
                    )
                seen.add(key.value)
                if key.tag.endswith(":bool"):  # a class may be called yes or no
                    key.tag = self.DEFAULT_SCALAR_TAG
        return super().construct_mapping(node, deep)


def _number(loader: StrictLoader, node: yaml.ScalarNode) -> int | float | str:
    """Text such as 007, 1.10 or 2024_01_05 may be a name, so it stays text until a key says."""
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            if str(number := kind(node.value)) == node.value:
                return number
    return node.value


StrictLoader.add_constructor("tag:yaml.org,2002:int", _number)
StrictLoader.add_constructor("tag:yaml.org,2002:float", _number)
# No setting is a date, but runs and folders are often named after one.
StrictLoader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)
