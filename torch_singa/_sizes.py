"""Amounts of memory, as people write them."""

import math
import numbers
import re

_AMOUNT = re.compile(r"(?P<number>[\d.,_]+(?:e\+?\d+)?)\s*(?P<prefix>[kmgt]?)(?P<suffix>i?b?|bytes?)")
_THOUSANDS = re.compile(r"[1-9]\d{0,2}(,\d{3})+(\.\d*)?")
_UNBOUNDED = ("none", "off", "inf", "unlimited")
MOST_BYTES = 2**63 - 1  # which the core reads as no budget


def bytes_of(name: str, value: object) -> int:
    """`kB` to `TB` are powers of 1000. `KiB`, `Ki` and a lone `k`, as Docker reads it, are powers of 1024."""
    if isinstance(value, bool) or not isinstance(value, (str, numbers.Real)):
        raise TypeError(f"{name} is {value!r}; it must be a number of bytes, or a string such as '600MiB'")
    amount = _read(name, value) if isinstance(value, str) else float(value)
    if not amount >= 1:
        raise ValueError(f"{name} is {value!r}; it must be at least one byte, or 'none' for no budget")
    return MOST_BYTES if amount >= MOST_BYTES else round(amount)


def _read(name: str, value: str) -> float:
    text = value.strip().strip("'\"").strip().lower()
    if text in _UNBOUNDED:
        return math.inf
    advice = f"{name} is {value!r}; it must be a size such as 600MiB, 0.6GB, 600m or 629145600"
    if not (parts := _AMOUNT.fullmatch(text)) or (parts["suffix"].startswith("i") and not parts["prefix"]):
        raise ValueError(advice)
    number = parts["number"]
    # "1,500 GB" is one and a half in much of the world.
    if "," in number and not (_THOUSANDS.fullmatch(number) and (not parts["prefix"] or number.count(",") > 1)):
        raise ValueError(
            f"{name} is {value!r}, in which the comma is ambiguous; leave it out, or write a decimal point"
        )
    base = 1000 if parts["suffix"].startswith("b") else 1024
    try:
        return float(number.replace(",", "")) * float(base ** " kmgt".index(parts["prefix"] or " "))
    except ValueError:
        raise ValueError(advice) from None
