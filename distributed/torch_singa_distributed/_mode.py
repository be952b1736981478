"""The text of `SINGA_COMM`."""

import math
from collections.abc import Callable
from dataclasses import dataclass

ALLOWED = (
    "fp32, fp16, bf16, topk:F (0 < F <= 1), threshold:T (T > 0), int8, partial:N (a whole number, N >= 1),"
    " diloco:H (a whole number, H >= 1) or async:S (a whole number, S >= 0)."
    " topk and threshold also take `,warmup=S` (a whole number of steps) and `,momentum=M` (0 <= M < 1)."
    " diloco also takes `,bits=B` (4 or 8), `,fragments=N` (a whole number, N >= 1), `,outer_lr=R` (R > 0)"
    " and `,outer_momentum=M` (0 <= M < 1)"
)
# Error feedback delays most of each gradient, which does the most harm while gradients still change fast.
WARMUP_STEPS = 30
_QUOTES = "\"'"  # an env file or a YAML list passes them on as part of the value

_Rule = tuple[Callable[[str], float], Callable[[float], bool]]
_COUNT: _Rule = (int, lambda count: count >= 0)
_POSITIVE_COUNT: _Rule = (int, lambda count: count >= 1)
_POSITIVE: _Rule = (float, lambda number: 0 < number < math.inf)
_MOMENTUM: _Rule = (float, lambda factor: 0 <= factor < 1)
_VALUES: dict[str, tuple[str, _Rule]] = {
    "topk": ("0.01", (float, lambda share: 0 < share <= 1)),
    "threshold": ("0.01", _POSITIVE),
    "partial": ("8", _POSITIVE_COUNT),
    "diloco": ("100", _POSITIVE_COUNT),
    "async": ("8", _COUNT),
}
_SPARSE_OPTIONS = {"warmup": _COUNT, "momentum": _MOMENTUM}
_OPTIONS: dict[str, dict[str, _Rule]] = {
    "topk": _SPARSE_OPTIONS,
    "threshold": _SPARSE_OPTIONS,
    "diloco": {
        "bits": (int, lambda bits: bits in (4, 8)),
        "fragments": _POSITIVE_COUNT,
        "outer_lr": _POSITIVE,
        "outer_momentum": _MOMENTUM,
    },
}


@dataclass(frozen=True)
class Mode:
    name: str
    value: float = 0
    warmup: float = WARMUP_STEPS
    momentum: float = 0
    # The defaults of diloco are measured; see docs/performance.md.
    bits: float = 4
    fragments: float = 10
    outer_lr: float = 1
    outer_momentum: float = 0.3

    @property
    def is_sparse(self) -> bool:
        return self.name in ("topk", "threshold")

    def __str__(self) -> str:
        head = f"{self.name}:{self.value}" if self.name in _VALUES else self.name
        changed = [name for name in _OPTIONS.get(self.name, ()) if getattr(self, name) != getattr(Mode, name)]
        return ",".join([head, *(f"{name}={getattr(self, name)}" for name in changed)])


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
    head, *rest = "".join(text.lower().split()).strip(_QUOTES).split(",")
    name, colon, value = (head or "fp32").partition(":")
    if name in _VALUES:
        default, rule = _VALUES[name]
        mode = Mode(name, _number(name, value if colon else default, rule))
    elif name in ("fp32", "fp16", "bf16", "int8"):
        if colon:
            raise ValueError(f"{name} takes no value")
        mode = Mode(name)
    else:
        raise ValueError(f"there is no mode {name!r}")

    options: dict[str, float] = {}
    for option, _, value in (word.partition("=") for word in rest):
        if option not in _OPTIONS.get(name, ()):
            raise ValueError(f"{name} has no option {option!r}")
        if option in options:
            raise ValueError(f"{option} is given twice")
        options[option] = _number(option, value, _OPTIONS[name][option])
    return Mode(mode.name, mode.value, **options)
