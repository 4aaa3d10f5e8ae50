"""A router's answers as text."""

import time
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from rich.filesize import decimal

Json = dict[str, Any]


def _cell(value: object) -> str:
    """Names come from clients and model files, and must not steer the terminal."""
    text = f"{value:,}" if isinstance(value, int) else "unknown" if value is None else str(value) or "-"
    return "".join(character if character.isprintable() else "?" for character in text)


def _table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich.table import Table

    from kvmesh_cli.tables import print_table

    table = Table(*headings, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(_cell, row))
    print_table(table)


def _duration(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{max(0, seconds):.0f} s"


def status(answer: Json) -> None:
    _table(
        ("Worker", "State", "Model", "Busy", "Queued", "Context", "Store", "Address"),
        (
            (
                *(each["id"], each["state"], each["model"], f"{each['busy_slots']} of {each['slots']}"),
                *(each["queued"], each["context"]),
                *(f"{decimal(each['store_bytes'])} of {decimal(each['store_quota_bytes'])}", each["address"]),
            )
            for each in answer["workers"]
        ),
    )
    if not (totals := answer["totals"]):
        print("\nThere are no totals: the indexer or Redis is down.")
    elif totals["prompt_tokens"]:
        print(
            f"\n{totals['requests']:,} requests reused {totals['reused_tokens'] / totals['prompt_tokens']:.0%} of "
            f"{totals['prompt_tokens']:,} prompt tokens, which saved about {_duration(totals['saved_seconds'])}."
        )
    misses = [request["miss"] for request in answer["requests"] if request["miss"]]
    remedies = {(miss["reason"], miss["cause"]): miss["remedy"] for miss in misses if miss["reason"] != "new"}
    counts = Counter((miss["reason"], miss["cause"]) for miss in misses)
    if remedies:
        print(f"\nMisses in the last {len(answer['requests'])} requests:")
        _table(
            ("Count", "Reason", "Cause", "Remedy"),
            ((counts[k], k[0], k[1] or "", v or "") for k, v in remedies.items()),
        )


def stats(answer: Json) -> None:
    def amounts(each: Json) -> tuple[object, ...]:
        return decimal(each["bytes"]), each["tokens"], each["sequences"], each["chunks"]

    headings = "Size", "Tokens", "Sequences", "Chunks"
    _table(
        ("Worker", *headings, "Quota", "Staging"),
        (
            (each["worker"], *amounts(each), decimal(each["quota_bytes"]), decimal(each["staging_bytes"]))
            for each in answer["workers"]
        ),
    )
    if answer["owners"]:
        print()
        _table(("Model", "Tenant", *headings), ((it["model"], it["tenant"], *amounts(it)) for it in answer["owners"]))


def sequences(answer: Json) -> None:
    _table(
        ("Sequence", "Worker", "Model", "Tenant", "Tokens", "Unused for"),
        (
            (it["id"][:12], it["worker"], it["model"], it["tenant"], it["tokens"], _duration(time.time() - it["used"]))
            for it in answer["sequences"]
        ),
    )


def verified(answer: Json) -> None:
    _table(
        ("Worker", "Chunks", "Size", "Damaged", "Dropped"),
        ((it["worker"], it["chunks"], decimal(it["bytes"]), it["damaged"], it["dropped"]) for it in answer["workers"]),
    )


def purged(answer: Json) -> None:
    _table(
        ("Worker", "Removed", "Slots emptied", "Left"),
        ((it["worker"], decimal(it["bytes"]), it["slots"], "; ".join(it["remains"])) for it in answer["workers"]),
    )


def unreached(answer: Json) -> str:
    return "\n".join(
        _cell(f"kvmesh: worker {each['worker']} at {each['address']} was not reached: {each['reason']}")
        for each in answer.get("unreached", ())
    )
