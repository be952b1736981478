"""The text of `SINGA_COMM`."""

import math
from collections.abc import Callable
from dataclasses import dataclass

ALLOWED = (
    "fp32, fp16, bf16, topk:F (0 < F <= 1), threshold:T (T > 0) or partial:N (a whole number, N >= 1)."
    " topk and threshold also take `,warmup=S` (a whole number of steps) and `,momentum=M` (0 <= M < 1)"
)
# Error feedback delays most of each gradient, which does the most harm while gradients still change fast.
WARMUP_STEPS = 30

_Rule = tuple[Callable[[str], float], Callable[[float], bool]]
_VALUES: dict[str, tuple[str, _Rule]] = {
    "topk": ("0.01", (float, lambda share: 0 < share <= 1)),
    "threshold": ("0.01", (float, lambda least: 0 < least < math.inf)),
    "partial": ("8", (int, lambda chunks: chunks >= 1)),
}
_OPTIONS: dict[str, _Rule] = {
    "warmup": (int, lambda steps: steps >= 0),
    "momentum": (float, lambda factor: 0 <= factor < 1),
}


@dataclass(frozen=True)
class Mode:
    name: str
    value: float = 0
    warmup: float = WARMUP_STEPS
    momentum: float = 0

    @property
    def is_sparse(self) -> bool:
        return self.name in ("topk", "threshold")

    def __str__(self) -> str:
        text = f"{self.name}:{self.value}" if self.name in _VALUES else self.name
        text += f",warmup={self.warmup}" if self.warmup != WARMUP_STEPS else ""
        return text + (f",momentum={self.momentum}" if self.momentum else "")


def _number(what: str, text: str, rule: _Rule) -> float:
    convert, is_allowed = rule
    try:
        if is_allowed(number := convert(text)):
            return number
    except ValueError:
        pass
    raise ValueError(f"{text!r} is not a value of {what}")


def parse(text: str) -> Mode:
    """Raises a ValueError that names the part at fault."""
    head, *rest = "".join(text.lower().split()).split(",")
    name, colon, value = (head or "fp32").partition(":")
    if name in _VALUES:
        default, rule = _VALUES[name]
        mode = Mode(name, _number(name, value if colon else default, rule))
    elif name in ("fp32", "fp16", "bf16"):
        if colon:
            raise ValueError(f"{name} takes no value")
        mode = Mode(name)
    else:
        raise ValueError(f"there is no mode {name!r}")

    options: dict[str, float] = {}
    for option, _, value in (word.partition("=") for word in rest):
        if not mode.is_sparse or option not in _OPTIONS:
            raise ValueError(f"{name} has no option {option!r}")
        if option in options:
            raise ValueError(f"{option} is given twice")
        options[option] = _number(option, value, _OPTIONS[option])
    return Mode(mode.name, mode.value, **options)
