"""Finds the earlier prompt that a request is most like, on one worker and then among them all. No I/O."""

import heapq
from collections.abc import Mapping, Sequence

from kvmesh.prefix import Name, Tokens
from kvmesh.v1 import worker_pb2 as pb
from kvmesh_worker.misses.likeness import RUN_TOKENS, compare, runs, sampled
from kvmesh_worker.misses.memory import Seen
from kvmesh_worker.slots import OPENING_TOKENS

_FINALISTS = 4


def _may_explain(prompt: Tokens, earlier: Tokens, known: int) -> bool:
    """Whether `earlier` can be why the prompt is new after its first `known` tokens.

    It may part from it long before: after a change of date, the day's first conversation computes the system prompt,
    and all the others still lose their history.
    """
    if (position := prompt.shared_with(earlier)) >= known - OPENING_TOKENS:
        return True
    alike = 2 * compare(prompt[:known], earlier, RUN_TOKENS).overlap >= known - position
    return alike and compare(prompt, earlier, RUN_TOKENS).reach > known + RUN_TOKENS


def _closest[T](prompt: Tokens, candidates: Mapping[T, Tokens], known: int) -> T | None:
    """Of those that have about the most of what follows the `known` tokens, the one that parts from the prompt last.

    A conversation that has changed twice is thus compared with its latest form.
    """
    covered: dict[T, int] = {}
    for key, earlier in candidates.items():
        if _may_explain(prompt, earlier, known):
            rest = compare(prompt[known:], earlier, RUN_TOKENS)
            covered[key] = rest.position + rest.overlap
    most = max(covered.values(), default=0)
    near = [key for key in covered if covered[key] >= most - max(2 * RUN_TOKENS, most // 10)]
    return max(near, key=lambda key: (prompt.shared_with(candidates[key]), covered[key]), default=None)


def recollect(earlier: Sequence[Seen], namespace: Name, prompt: Tokens, reused: int) -> pb.Recollection:
    """`earlier` has the latest first, which wins a tie."""
    shared = {seen: prompt.shared_with(seen.tokens) for seen in earlier}
    ours = [seen for seen in earlier if seen.namespace == namespace]
    found = pb.Recollection(
        computed_tokens=max((shared[seen] for seen in ours), default=0),
        foreign_tokens=max((shared[seen] for seen in earlier if seen.namespace != namespace), default=0),
    )
    known = max(reused, found.computed_tokens)
    rest = runs(prompt[known:])
    finalists = heapq.nlargest(_FINALISTS, ours, key=lambda seen: (sampled(rest, seen.runs), shared[seen]))
    finalists += heapq.nlargest(1, ours, key=shared.__getitem__)
    if best := _closest(prompt, {seen: seen.tokens for seen in finalists}, known):
        found.closest, found.reasoned_tokens, found.later_turn = best.tokens.packed, best.reasoned, best.later_turn
    return found


def merged(recollections: Sequence[pb.Recollection], prompt: Tokens) -> pb.Recollection:
    """Of which there is at least one."""
    best, known = pb.Recollection(), max(each.computed_tokens for each in recollections)
    candidates = {index: Tokens(each.closest) for index, each in enumerate(recollections) if each.closest}
    if (index := _closest(prompt, candidates, known)) is not None:
        best.CopyFrom(recollections[index])
    best.computed_tokens, best.foreign_tokens = known, max(each.foreign_tokens for each in recollections)
    return best
