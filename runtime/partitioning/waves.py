"""Groups nodes into partitions that can run one after the other, so that no cycle can form."""

import heapq
from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Sequence

from mortise.providers import Node

_MOST_TRIES = 4


def group_in_waves(nodes: Sequence[Node], owners: Sequence[Hashable]) -> list[list[Node]]:
    """Each wave takes all of one owner's nodes that are ready, or become so on the way.

    Which owner begins decides how many waves there are, so a few that could begin are tried.
    """
    makers = {name: number for number, node in enumerate(nodes) for name in node.outputs}
    sources = [{makers[name] for name in node.needs if name in makers} for node in nodes]
    users: list[list[int]] = [[] for _ in nodes]
    for number, needed in enumerate(sources):
        for source in needed:
            users[source].append(number)

    def waves_from(first: Hashable) -> list[list[Node]]:
        missing, left = list(map(len, sources)), Counter(owners)
        ready: dict[Hashable, list[int]] = defaultdict(list)
        finishing: deque[Hashable] = deque()

        def release(number: int) -> None:
            owner = owners[number]
            heapq.heappush(ready[owner], number)
            left[owner] -= 1
            if not left[owner]:
                finishing.append(owner)

        for number, count in enumerate(missing):
            if not count:
                release(number)
        waves, preferred = [], [first]
        while ready:
            # An owner whose nodes are all ready gains nothing by waiting, and others may by it.
            if finishing:
                owner = finishing.popleft()
            else:
                owner = preferred.pop() if preferred else min(ready, key=lambda o: ready[o][0])
            wave = []
            while ready[owner]:
                wave.append(heapq.heappop(ready[owner]))
                for user in users[wave[-1]]:
                    missing[user] -= 1
                    if not missing[user]:
                        release(user)
            del ready[owner]
            waves.append([nodes[number] for number in wave])
        return list(filter(None, waves))

    firsts = list(dict.fromkeys(o for o, needed in zip(owners, sources, strict=True) if not needed))
    return min(map(waves_from, firsts[:_MOST_TRIES]), key=len, default=[])
