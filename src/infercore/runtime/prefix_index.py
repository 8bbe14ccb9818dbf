"""A radix tree of the cached sequences' tokens. A search costs the prompt's length, however many are cached."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from infercore.runtime.sequence import Sequence, common_length


@dataclass(eq=False)
class Node:
    """The `tokens` that lead to position `end`.

    Attributes:
        holders: The sequences that have all of these tokens, the newest last. Some may not have computed them yet.
        snapshot: The name of one that was taken at `end`.
    """

    tokens: list[int]
    end: int
    parent: "Node | None"
    children: dict[int, "Node"] = field(default_factory=dict)
    holders: dict[Sequence, None] = field(default_factory=dict)
    snapshot: str | None = None

    @property
    def start(self) -> int:
        return self.end - len(self.tokens)


class PrefixIndex:
    """A node lasts for as long as some sequence holds it."""

    def __init__(self) -> None:
        self._root = Node([], 0, None)
        self._leaves: dict[Sequence, Node] = {}

    def match(self, tokens: list[int], limit: int) -> list[tuple[Node, int]]:
        """Return each node that `tokens[:limit]` runs into, the deepest first, with the position where it leaves it."""
        path, node, position = [], self._root, 0
        while position == node.end and position < limit and (child := node.children.get(tokens[position])):
            node = child
            position += common_length(node.tokens, tokens[position : min(node.end, limit)])
            path.append((node, position))
        return path[::-1]

    def insert(self, sequence: Sequence, length: int) -> list[str]:
        """Index its first `length` tokens in place of any others, and return the snapshots that nothing now holds."""
        path = self.match(sequence.tokens, length)
        leaf = self._split(*path[0]) if path else self._root
        if leaf.end < length:
            leaf.children[sequence.tokens[leaf.end]] = child = Node(sequence.tokens[leaf.end : length], length, leaf)
            leaf = child
        before = self._leave(sequence)
        self._leaves[sequence] = leaf
        for node in _upwards(leaf):
            node.holders[sequence] = None
        return _pruned(before)

    def remove(self, sequence: Sequence) -> list[str]:
        """Forget a sequence, and return the snapshots that nothing now holds."""
        return _pruned(self._leave(sequence))

    def node_at(self, sequence: Sequence, position: int) -> Node:
        """Return the node that ends at one of a sequence's indexed positions."""
        return self._split(next(node for node in _upwards(self._leaves[sequence]) if node.start < position), position)

    def snapshots(self, sequence: Sequence) -> Iterator[str]:
        """Yield those that lie within a sequence's indexed tokens, the last first."""
        return (node.snapshot for node in _upwards(self._leaves[sequence]) if node.snapshot)

    def _leave(self, sequence: Sequence) -> list[Node]:
        nodes = list(_upwards(self._leaves.pop(sequence, self._root)))
        for node in nodes:
            del node.holders[sequence]
        return nodes

    @staticmethod
    def _split(node: Node, position: int) -> Node:
        """The lower part stays the same object, so that what refers to a node's end goes on doing so."""
        if position == node.end:
            return node
        assert node.parent is not None
        cut = position - node.start
        upper = Node(node.tokens[:cut], position, node.parent, {node.tokens[cut]: node}, dict(node.holders))
        node.parent.children[node.tokens[0]] = upper
        node.tokens, node.parent = node.tokens[cut:], upper
        return upper


def _upwards(node: Node) -> Iterator[Node]:
    while node.parent is not None:
        yield node
        node = node.parent


def _pruned(nodes: list[Node]) -> list[str]:
    orphans = []
    for node in nodes:
        if not node.holders and node.parent is not None:
            del node.parent.children[node.tokens[0]]
            orphans += [node.snapshot] if node.snapshot else []
    return orphans
