"""Sizes as people write them."""

import re


def read_size(text: str) -> int:
    found = re.fullmatch(r"(\d{1,20}(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?", str(text).strip().lower())
    if not found:
        raise ValueError(f"{text!r} is not a size such as 500MB, 20GB or 1.5TiB")
    number, unit, binary = found.groups()
    return int(float(number) * (1024 if binary else 1000) ** " kmgt".index(unit or " "))
