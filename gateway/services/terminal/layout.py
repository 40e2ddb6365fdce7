"""A tab's panes as a binary tree with real sizes, to and from tmux's layout strings.

tmux flattens splits that run the same way, but keeps a nested layout that it is given. So the tree
is stored in tmux itself, and outlives the daemon.
"""

import re
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

_CELL = re.compile(r"(\d{1,5})x(\d{1,5}),-?\d{1,5},-?\d{1,5}(?:,(\d{1,10})(?![\dx])|([{\[]))")
_MAX_CELLS = 400  # Bounds the depth of every walk below.


@dataclass(frozen=True)
class Leaf:
    """One pane of a layout, named by its tmux id."""

    width: int
    height: int
    pane: str


@dataclass(frozen=True)
class Split:
    """An area that is divided in two."""

    width: int
    height: int
    across: bool  # Left and right, not top and bottom.
    first: "Node"
    second: "Node"

    @property
    def ratio(self) -> float:
        first, second = (_extent(node, self.across) for node in (self.first, self.second))
        return round(first / max(1, first + second), 4)


Node = Leaf | Split


def _extent(node: Node, across: bool) -> int:
    return node.width if across else node.height


def _join(across: bool, first: Node, second: Node) -> Split:
    """A split of the two nodes, with one cell between them for the border."""
    if across:
        return Split(first.width + 1 + second.width, first.height, across, first, second)
    return Split(first.width, first.height + 1 + second.height, across, first, second)


class Layout(NamedTuple):
    """The layout of one tab."""

    tree: Node
    is_exact: bool  # Whether tmux has just this tree, and so could be given a changed one.


def of_tab(layout: str, panes: Sequence[Leaf]) -> Layout:
    """A tree that has each of the tab's `panes`, whatever tmux's `layout` says.

    Floating panes (tmux 3.7) are put below the rest. If the string cannot be parsed, all panes are
    stacked in that way.
    """
    try:
        tiled = [parse(layout)]
    except ValueError:
        tiled = []
    placed = {leaf.pane for tree in tiled for leaf in leaves(tree)}
    trees = [*tiled, *(pane for pane in panes if pane.pane not in placed)]
    is_exact = bool(tiled) and len(trees) == 1
    while len(trees) > 1:  # In pairs, so that many panes make no deep tree.
        pairs = zip(trees[::2], trees[1::2], strict=False)
        trees = [_join(False, *pair) for pair in pairs] + trees[len(trees) // 2 * 2 :]
    return Layout(trees[0], is_exact)


def parse(layout: str) -> Node:
    """The tree of the panes that do not float. Raises ValueError."""
    if layout.count("x") > _MAX_CELLS:
        raise ValueError("the layout has too many cells")
    # Floating panes are listed at the end, in `<…>`, and are among the others too.
    tiled, _, suffix = layout.partition("<")
    floating = {f"%{cell[3]}" for cell in _CELL.finditer(suffix)}
    node, end = _parse_cell(tiled, tiled.find(",") + 1, floating)
    if end != len(tiled):
        raise ValueError("the layout goes on past its end")
    if node is None:
        raise ValueError("every pane of the layout floats")
    return node


def _parse_cell(layout: str, at: int, floating: Container[str]) -> tuple[Node | None, int]:
    cell = _CELL.match(layout, at)
    if not cell:
        raise ValueError(f"no cell at {at} of the layout")
    size = int(cell[1]), int(cell[2])
    if cell[3]:
        pane = f"%{cell[3]}"
        leaf = None if pane in floating else Leaf(*size, pane)
        return leaf, cell.end()
    across = cell[4] == "{"
    children: list[Node] = []
    at = cell.end() - 1
    while at < cell.end() or layout.startswith(",", at):
        child, at = _parse_cell(layout, at + 1, floating)
        if child:
            children.append(child)
    if not layout.startswith("}" if across else "]", at):
        raise ValueError("a split of the layout is not closed")
    node = children.pop() if children else None
    while node and children:
        node = _join(across, children.pop(), node)
    # While a pane is zoomed, this mismatch is the only sign that some panes float.
    if node and (node.width, node.height) != size:
        raise ValueError("the cells of a split do not fill it")
    return node, at + 1


def render(node: Node) -> str:
    body, checksum = _render(node, 0, 0), 0
    for character in body:
        checksum = (((checksum >> 1) | ((checksum & 1) << 15)) + ord(character)) & 0xFFFF
    return f"{checksum:04x},{body}"


def _render(node: Node, x: int, y: int) -> str:
    cell = f"{node.width}x{node.height},{x},{y}"
    if isinstance(node, Leaf):
        return f"{cell},{node.pane[1:]}"
    first = _render(node.first, x, y)
    if node.across:
        return f"{cell}{{{first},{_render(node.second, x + node.first.width + 1, y)}}}"
    return f"{cell}[{first},{_render(node.second, x, y + node.first.height + 1)}]"


def leaves(node: Node) -> list[Leaf]:
    return [node] if isinstance(node, Leaf) else leaves(node.first) + leaves(node.second)


def _minimum_extent(node: Node, across: bool) -> int:
    if isinstance(node, Leaf):
        return 1
    first, second = _minimum_extent(node.first, across), _minimum_extent(node.second, across)
    return first + 1 + second if node.across == across else max(first, second)


def _stretch(node: Node, across: bool, size: int) -> Node:
    if isinstance(node, Leaf):
        return replace(node, width=size) if across else replace(node, height=size)
    if node.across == across:
        return _divide(node, size, node.ratio)
    first, second = _stretch(node.first, across, size), _stretch(node.second, across, size)
    return _join(node.across, first, second)


def _divide(split: Split, size: int, ratio: float) -> Split:
    across, room = split.across, size - 1
    share = max(round(room * ratio), _minimum_extent(split.first, across))
    share = min(share, room - _minimum_extent(split.second, across))
    first = _stretch(split.first, across, share)
    second = _stretch(split.second, across, room - share)
    return _join(across, first, second)


def _rewrite(node: Node, change: Callable[[Node], Node | None]) -> Node:
    if changed := change(node):
        return changed
    if isinstance(node, Leaf):
        return node
    return replace(node, first=_rewrite(node.first, change), second=_rewrite(node.second, change))


def _is_pane(node: Node, pane: str) -> bool:
    return isinstance(node, Leaf) and node.pane == pane


def with_split(node: Node, pane: str, new: str, *, across: bool) -> Node:
    def change(found: Node) -> Node | None:
        if not _is_pane(found, pane):
            return None
        pair = _join(across, found, Leaf(found.width, found.height, new))
        return _divide(pair, _extent(found, across), 0.5)

    return _rewrite(node, change)


def with_share(node: Node, pane: str, share: float) -> Node:
    """Give `pane` this share of the split that holds it."""

    def change(found: Node) -> Node | None:
        if isinstance(found, Split):
            for child, ratio in ((found.first, share), (found.second, 1 - share)):
                if _is_pane(child, pane):
                    return _divide(found, _extent(found, found.across), ratio)
        return None

    return _rewrite(node, change)
