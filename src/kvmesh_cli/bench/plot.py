"""A benchmark's figures as bars. Needs the extra `plot`."""

from pathlib import Path

from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from kvmesh.errors import SetupError
from kvmesh_cli.bench.report import Row

_COLOURS = ("#2563eb", "#111827", "#9ca3af", "#d97706", "#0d9488", "#9333ea")


def check(file: Path) -> None:
    if file.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes() or not file.parent.is_dir():
        raise SetupError(f"--plot needs a .png, .svg or .pdf file in a folder that exists, not {file}")


def _kind(row: Row) -> tuple[str, str]:
    return row.measure.partition(": ")[2], row.unit


def draw(rows: list[Row], file: Path) -> None:
    """Draws the rows that measure what the first one does."""
    rows = [row for row in rows if _kind(row) == _kind(rows[0])]
    names = list(dict.fromkeys(name for row in rows for name in row.values))
    figure = Figure(figsize=(8, 1 + 0.17 * len(rows) * (len(names) + 1)), layout="constrained")
    axes, height = figure.subplots(), 1 / (len(names) + 1)
    for number, name in enumerate(names):
        places = [(at + number * height, row.values[name]) for at, row in enumerate(rows) if name in row.values]
        tops, lengths = zip(*places, strict=True)
        bars = axes.barh(tops, lengths, height, label=name, color=_COLOURS[number % len(_COLOURS)])
        axes.bar_label(bars, fmt="{:,.3g}" if max(lengths) < 1000 else "{:,.0f}", padding=2, fontsize=7)
    middle = (len(names) - 1) * height / 2
    axes.set_yticks([at + middle for at in range(len(rows))], [row.measure.partition(": ")[0] for row in rows])
    axes.set_xlabel(", ".join(filter(None, _kind(rows[0]))))
    axes.margins(x=0.08, y=0.02)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(names), frameon=False)
    figure.savefig(file, dpi=110)
