"""A benchmark's figures, as a table or as JSON."""

from dataclasses import asdict, dataclass

import msgspec
from rich import box
from rich.console import Console
from rich.table import Table


@dataclass(frozen=True)
class Row:
    """One measure, by the name of what was measured. The first value is kvmesh's."""

    measure: str
    unit: str
    values: dict[str, float]


def progress(message: str) -> None:
    Console(stderr=True).print(message, style="dim", markup=False, highlight=False)


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 or value == int(value) else f"{value:.3g}"


def show(rows: list[Row], *, as_json: bool) -> None:
    if as_json:
        print(msgspec.json.format(msgspec.json.encode({"rows": list(map(asdict, rows))})).decode())
        return
    names = list(dict.fromkeys(name for row in rows for name in row.values))
    table = Table("", "", *names, box=box.SIMPLE_HEAD, caption="In brackets: kvmesh's figure divided by that one.")
    for row in rows:
        ours = next(iter(row.values.values()))
        cells = {name: _number(value) for name, value in row.values.items()}
        for name, value in list(row.values.items())[1:]:
            cells[name] += f" ({ours / value:.2f})" if value else ""
        table.add_row(row.measure, row.unit, *(cells.get(name, "") for name in names))
    console = Console()
    console.width = console.width if console.is_terminal else 160
    console.print(table)
