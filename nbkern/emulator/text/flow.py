"""Orders a kernel's lines so that threads which have parted meet again soon.

The machine always runs the threads that are furthest behind. For that to join them, every branch but a loop's own must
go forwards, and a loop's lines must come before those that follow it.
"""

import itertools
from collections.abc import Iterable, Mapping

from nbkern.emulator.text.linker import Line
from nbkern.emulator.text.operands import Label

Graph = Mapping[Label, list[Label]]


def arrange(items: list[Line | Label]) -> list[Line]:
    """Drops what cannot be reached, and sets each label's `pc`."""
    blocks = _basic_blocks(items)
    labels = list(blocks)
    following = dict(itertools.pairwise(labels))
    falls_to = {label: following[label] for label in following if _falls_through(blocks[label])}
    graph = {label: _targets(blocks[label]) + ([falls_to[label]] if label in falls_to else []) for label in labels}
    order = _loops_together(graph, labels[:1], set(labels))
    lines: list[Line] = []
    for label, next_label in zip(order, [*order[1:], None], strict=True):
        label.pc = len(lines)
        lines += blocks[label]
        if falls_to.get(label, next_label) is not next_label:
            lines.append(Line("bra", [falls_to[label]], None, (lines or blocks[labels[-1]])[-1].statement))
    return lines


def _basic_blocks(items: list[Line | Label]) -> dict[Label, list[Line]]:
    current: list[Line] = []
    blocks = {Label(): current}
    for item in items:
        if isinstance(item, Label):
            current = blocks[item] = []
            continue
        if current and _leaves(current[-1]):
            current = blocks[Label()] = []
        current.append(item)
    return blocks


def _leaves(line: Line) -> bool:
    return line.opcode.split(".")[0] in ("bra", "brx", "exit", "trap")


def _falls_through(block: list[Line]) -> bool:
    return not block or not _leaves(block[-1]) or block[-1].guard is not None


def _targets(block: list[Line]) -> list[Label]:
    operands = block[-1].operands if block else []
    return [target for label in operands if isinstance(label, Label) for target in label.table or [label]]


def _loops_together(graph: Graph, starts: list[Label], among: set[Label]) -> list[Label]:
    """Strongly connected components in topological order (Kosaraju), each ordered in turn without its head."""
    forward = _postorder(graph, starts, among)[::-1]
    reverse: dict[Label, list[Label]] = {label: [] for label in forward}
    for label in forward:
        for target in graph[label]:
            if target in reverse:
                reverse[target].append(label)
    order, unplaced = [], set(forward)
    for head in forward:
        if head in unplaced:
            loop = set(_postorder(reverse, [head], unplaced))
            unplaced -= loop
            order += [head, *(_loops_together(graph, graph[head], loop - {head}) if len(loop) > 1 else [])]
    return order


def _postorder(graph: Graph, starts: Iterable[Label], among: set[Label]) -> list[Label]:
    finished, seen = [], set()
    path, branches = [], [iter(starts)]
    while branches:
        label = next((target for target in branches[-1] if target in among and target not in seen), None)
        if label:
            seen.add(label)
            path.append(label)
            branches.append(iter(graph[label]))
        else:
            branches.pop()
            if path:
                finished.append(path.pop())
    return finished
