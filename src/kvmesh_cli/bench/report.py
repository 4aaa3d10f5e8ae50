"""A benchmark's figures, as a table or as JSON."""

from dataclasses import asdict, dataclass
from statistics import median

import msgspec
from rich import box
from rich.console import Console
from rich.table import Table

from kvmesh_cli.tables import print_table


@dataclass(frozen=True)
class Row:
    """One measure, by the name of what was measured. The first value is kvmesh's."""

    measure: str
    unit: str
    values: dict[str, float]


class Samples:
    """Collects measurements, of which the medians are reported."""

    def __init__(self) -> None:
        self._values: dict[tuple[str, str], dict[str, list[float]]] = {}

    def add(self, measure: str, unit: str, name: str, value: float) -> None:
        self._values.setdefault((measure, unit), {}).setdefault(name, []).append(value)

    def rows(self) -> list[Row]:
        return [
            Row(*key, {name: median(values[name]) for name in sorted(values, key=lambda name: name != "kvmesh")})
            for key, values in self._values.items()
        ]


def progress(message: str) -> None:
    Console(stderr=True).print(message, style="dim", markup=False, highlight=False)


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 or value == int(value) else f"{value:.3g}"


def show(rows: list[Row], *, as_json: bool) -> None:
    if as_json:
        print(msgspec.json.format(msgspec.json.encode({"rows": list(map(asdict, rows))})).decode())
        return
    names = list(dict.fromkeys(name for row in rows for name in row.values))
    table = Table("", "", *names, box=box.SIMPLE_HEAD, caption="In brackets: the row's first figure over that one.")
    for row in rows:
        ours = next(iter(row.values.values()))
        cells = {name: _number(value) for name, value in row.values.items()}
        for name, value in list(row.values.items())[1:]:
            cells[name] += f" ({ours / value:.2f})" if value else ""
        table.add_row(row.measure, row.unit, *(cells.get(name, "") for name in names))
    print_table(table)
