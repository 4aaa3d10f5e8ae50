"""Prints tables. Their cells are text, never markup."""

from rich.console import Console
from rich.table import Table

# In a file or a pipe, rows are not wrapped.
_UNWRAPPED = 200


def print_table(table: Table) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    console.width = console.width if console.is_terminal else _UNWRAPPED
    console.print(table)
