"""Caffe2's 18 learning-rate policies.

Each reads and checks its keywords, and returns the rate as a function of `alpha` and of the
iteration n, which is 1 on the first step.
"""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from adamite.optimizers import values

Schedule: TypeAlias = Callable[[float, int], float]

# Matches the keywords that some policy reads. Any other key of a group is the user's own.
KEYWORD = re.compile(
    r"sub_policy_\w+|(cosine_|cyclical_)?(gamma|power|decay|step_?size|period|t_mult|lr_shrink|(min|max)_lr"
    r"|max_iter|active_first|(in)?active_period|m[123]|n[12]|(\w+_)?(num_iter|multiplier)(_[12])?)"
)


class Keywords:
    """A reader of a policy's keywords. It records which were read, and which were missing and taken as 0."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._settings, self._prefix = settings, ""
        self.used: dict[str, Any] = {}
        self.zeroed: list[str] = []

    def within(self, prefix: str) -> "Keywords":
        """Return a reader for a nested policy, whose keywords have this prefix. It shares the records."""
        inner = Keywords(self._settings)
        inner._prefix, inner.used, inner.zeroed = self._prefix + prefix, self.used, self.zeroed
        return inner

    def read(self, name: str, check: values.Check, default: Any = None) -> Any:
        """Return a keyword's checked value. Without a default, the keyword is required."""
        name = self._prefix + name
        if name in self._settings:
            self.used[name] = check(name, self._settings[name])
            return self.used[name]
        if default is None:
            raise ValueError(f"the policy needs the keyword {name}")
        return default

    def real(self, name: str, default: float | None = None) -> float:
        return float(self.read(name, _real, default))

    def real_or_zero(self, name: str) -> float:
        if self._prefix + name not in self._settings:
            self.zeroed.append(self._prefix + name)
        return self.real(name, 0.0)

    def count(self, name: str, default: int | None = None, least: int = 0) -> int:
        return int(self.read(name, lambda name, value: whole_number(name, value, least), default))


def _real(name: str, value: Any) -> float:
    return float(values.number(name, value, low=-math.inf))


def whole_number(name: str, value: Any, least: int = 0) -> int:
    number = float(values.number(name, value, low=least))
    if not number.is_integer():
        raise ValueError(f"{name} must be a whole number, not {value}")
    return int(number)


def _ramp(start: float, length: int, n: int) -> float:
    """Return a multiplier that goes linearly from `start` to 1 over `length` iterations."""
    return start + (1 - start) * n / length if n < length else 1.0


def fixed(keywords: Keywords) -> Schedule:
    return lambda alpha, n: alpha


def step(keywords: Keywords) -> Schedule:
    size, gamma = keywords.count("stepsize", least=1), keywords.real_or_zero("gamma")
    return lambda alpha, n: alpha * math.pow(gamma, n // size)


def exp(keywords: Keywords) -> Schedule:
    gamma = keywords.real_or_zero("gamma")
    return lambda alpha, n: alpha * math.pow(gamma, n)


def inv(keywords: Keywords) -> Schedule:
    gamma, power = keywords.real_or_zero("gamma"), keywords.real_or_zero("power")
    return lambda alpha, n: alpha * math.pow(1 + gamma * n, -power)


def poly(keywords: Keywords) -> Schedule:
    """Decay polynomially. As it is not clamped, past `max_iter` the rate is negative, rising or undefined."""
    last, power = keywords.count("max_iter", least=1), keywords.real_or_zero("power")
    return lambda alpha, n: alpha * math.pow(1 - n / last, power)


def gate(keywords: Keywords) -> Schedule:
    switch = keywords.count("num_iter", 0)
    before, after = keywords.real("multiplier_1", 1.0), keywords.real("multiplier_2", 1.0)
    return lambda alpha, n: alpha * (before if n < switch else after)


def alter(keywords: Keywords) -> Schedule:
    active, inactive = keywords.count("active_period"), keywords.count("inactive_period")
    if not active + inactive:
        raise ValueError("active_period and inactive_period cannot both be 0")
    lead = 0 if keywords.read("active_first", values.flag, True) else inactive
    return lambda alpha, n: alpha if (n - lead) % (active + inactive) < active else 0.0


def linear_warmup(keywords: Keywords) -> Schedule:
    start, length = keywords.real("start_multiplier", 0.0), keywords.count("num_iter", 0)
    return lambda alpha, n: alpha * _ramp(start, length, n)


def constant_warmup(keywords: Keywords) -> Schedule:
    multiplier, length = keywords.real("multiplier", 0.5), keywords.count("num_iter", 0)
    return lambda alpha, n: alpha * multiplier if n < length else alpha


def piece_warmup(keywords: Keywords) -> Schedule:
    m1, m2, m3 = (keywords.real(name, 0.5) for name in ("m1", "m2", "m3"))
    n1, n2 = keywords.count("n1", 0), keywords.count("n2", 0)
    return lambda alpha, n: alpha * (m1 if n < n1 else m2 if n < n2 else m3)


def hill(keywords: Keywords) -> Schedule:
    peak = keywords.count("num_iter")
    start, end = keywords.real("start_multiplier", 0.0), keywords.real("end_multiplier", 0.0)
    gamma, power = keywords.real_or_zero("gamma"), keywords.real_or_zero("power")

    def rate(alpha: float, n: int) -> float:
        if n < peak:
            return alpha * _ramp(start, peak, n)
        return alpha * max(end, math.pow(1 + gamma * (n - peak), -power))

    return rate


def slope(keywords: Keywords) -> Schedule:
    first = keywords.count("num_iter_1")
    last = keywords.count("num_iter_2", least=first + 1)
    start, end = keywords.real_or_zero("multiplier_1"), keywords.real_or_zero("multiplier_2")
    return lambda alpha, n: (
        alpha * (start if n < first else max(end, start + (end - start) * (n - first) / (last - first)))
    )


def _triangles(peak: float, half_period: int, decay: float) -> Schedule:
    def rate(alpha: float, n: int) -> float:
        cycle = n // (2 * half_period)
        height = 1 - abs(n / half_period - 2 * cycle - 1)
        return alpha + (abs(peak) - alpha) * height * math.pow(decay, cycle)  # The peak is an absolute rate.

    return rate


def cyclical(keywords: Keywords) -> Schedule:
    half_period = keywords.count("stepsize", least=1)
    return _triangles(keywords.real("max_lr", 0.005), half_period, keywords.real("decay", 1.0))


def cosine(keywords: Keywords) -> Schedule:
    """Anneal along a cosine, with restarts. Despite their names, `min_lr` and `max_lr` multiply alpha."""
    low, high = keywords.real("min_lr", 0.1), keywords.real("max_lr", 0.5)
    period, shrink = keywords.count("period", 50, least=1), keywords.real("lr_shrink", 0.99)
    growth = float(keywords.read("t_mult", values.positive, 1.0))

    def rate(alpha: float, n: int) -> float:
        if growth == 1:
            cycle, cycle_start = n // period, float(n // period * period)
        else:
            cycle = math.floor(math.log(1 + n / period * (growth - 1)) / math.log(growth))
            cycle_start = period * (growth**cycle - 1) / (growth - 1)
        phase = math.pi * (n - cycle_start) / (period * growth**cycle)
        return alpha * math.pow(shrink, cycle) * (low + (high - low) * (1 + math.cos(phase)) / 2)

    return rate


def _after_warmup(keywords: Keywords, schedule: Schedule) -> Schedule:
    """Put a constant and then a linear warm-up in front of a schedule."""
    start = keywords.real("start_warmup_multiplier", 0.1)
    constant_steps, linear_steps = (
        keywords.count(f"{kind}_warmup_num_iter", 10**7) for kind in ("constant", "linear")
    )

    def rate(alpha: float, n: int) -> float:
        if n < constant_steps + linear_steps:
            return alpha * (start if n < constant_steps else _ramp(start, linear_steps, n - constant_steps))
        return schedule(alpha, n - constant_steps - linear_steps)

    return rate


def constant_then_linear_warmup(keywords: Keywords) -> Schedule:
    return _after_warmup(keywords, fixed(keywords))


def composite_cyclical(keywords: Keywords) -> Schedule:
    inner = keywords.within("cyclical_")
    half_period = inner.count("step_size", 10**6, least=1)
    return _after_warmup(
        keywords, _triangles(inner.real("max_lr", 0.05), half_period, inner.real("decay", 1.0))
    )


def composite_cosine(keywords: Keywords) -> Schedule:
    return _after_warmup(keywords, cosine(keywords.within("cosine_")))


def composite(keywords: Keywords) -> Schedule:
    """Run one policy after another. Each sees the global n, and the last never ends."""
    lengths = keywords.read("sub_policy_num_iters", _lengths)
    pieces = []
    for index in range(len(lengths)):
        inner = keywords.within(f"sub_policy_{index}_")
        name = inner.read("policy", policy_name)
        if name == "composite":
            raise ValueError(f"sub_policy_{index}_policy cannot itself be 'composite'")
        pieces.append((sum(lengths[: index + 1]), inner.real("lr_scale", 1.0), POLICIES[name](inner)))

    def rate(alpha: float, n: int) -> float:
        _, scale, schedule = next((piece for piece in pieces if n <= piece[0]), pieces[-1])
        return scale * schedule(alpha, n)

    return rate


def _lengths(name: str, value: Any) -> list[int]:
    if isinstance(value, str) or not hasattr(value, "__len__") or not len(value):
        raise ValueError(f"{name} must list the length of at least one piece, not {value!r}")
    return [whole_number(name, length, least=1) for length in value]


def policy_name(name: str, value: Any) -> str:
    if not isinstance(value, str) or value not in POLICIES:
        raise ValueError(f"unknown {name} {value!r}; the policies are {', '.join(POLICIES)}")
    return str(value)


POLICIES: dict[str, Callable[[Keywords], Schedule]] = {
    "fixed": fixed,
    "step": step,
    "exp": exp,
    "inv": inv,
    "poly": poly,
    "gate": gate,
    "alter": alter,
    "linearWarmup": linear_warmup,
    "constantWarmup": constant_warmup,
    "pieceWarmup": piece_warmup,
    "hill": hill,
    "slope": slope,
    "cyclical": cyclical,
    "cosine": cosine,
    "constantThenLinearWarmup": constant_then_linear_warmup,
    "compositeCyclical": composite_cyclical,
    "compositeCosine": composite_cosine,
    "composite": composite,
}


def rate(group: Mapping[str, Any], n: int) -> float:
    """Return a group's learning rate at iteration n, or raise ValueError if it is not finite."""
    schedule = POLICIES[policy_name("policy", group["policy"])](Keywords(group))
    try:
        value = schedule(float(group["lr"]), n)
    except (ValueError, ArithmeticError):
        value = math.nan
    if not math.isfinite(value):
        raise ValueError(
            f"policy {group['policy']!r} has no finite rate at iteration {n}; check its keywords"
        )
    return value
