"""The lines in which the patch says what became of each optimizer."""

import atexit
import os
import sys
import threading
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple, cast

from torch.nn.parameter import is_lazy

from adamite.engine import shards
from adamite.engine.listing import listings
from adamite.optimizers.adam import AdamW
from adamite.optimizers.base import Optimizer
from adamite.tools.counterparts import THIRD_PARTY_COUNTERPARTS, TORCH_COUNTERPARTS, third_party_counterpart

# The path of the file that `adamite run` prints at the end, unless an optimizer has deleted it.
# `startup/sitecustomize.py` has this name too.
NOTICE_VARIABLE = "ADAMITE_RUN_NOTICE"
# So many optimizers of one class get a line each. The rest share one.
_OWN_LINES = 3


class Report:
    """The lines of one call of `patch`.

    A script may build an optimizer for each parameter, or a new one in each round. Their shared line is
    written after a second. That wait doubles each time, so that a long run gets few lines.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._said: set[str] = set()
        self._built: Counter[_Outcome] = Counter()
        # The number of optimizers, their elements and their bytes of state, for each line that is due.
        self._due: dict[_Outcome, Counter[str]] = {}
        self._timer: threading.Timer | None = None
        self._seconds_to_wait = 1

    def say_once(self, message: str) -> None:
        with self._lock:
            if message not in self._said:
                self._said.add(message)
                _write(message)

    def left(self, kind: type, reason: str, advice: str | None = None) -> None:
        """Say why the optimizers of a class stay as they are, and what to choose instead."""
        advice = advice or f"choose {class_path(_nearest_class(kind))}"
        self.say_once(
            f"left {class_path(kind)} as it is, without any options, because {reason}. "
            f"For Adamite's step, {advice}"
        )

    def built(
        self,
        optimizer: Optimizer,
        replaced: type | None,
        options: Mapping[str, Any],
        refusals: Mapping[str, str],
    ) -> None:
        """Announce an optimizer of Adamite's, and delete the launcher's notice that nothing was replaced."""
        outcome = _Outcome.of(optimizer, replaced, options, refusals)
        with self._lock:
            self._built[outcome] += 1
            if self._built[outcome] <= _OWN_LINES:
                _write(outcome.line(_measure(optimizer), is_shared=False))
            else:
                self._due.setdefault(outcome, Counter()).update(_measure(optimizer))
                self._flush_soon()
        with suppress(OSError):  # Another process was first, or the launcher has not started this one.
            os.unlink(os.environ.get(NOTICE_VARIABLE, ""))

    def _flush_soon(self) -> None:
        if self._timer is None:
            self._timer = threading.Timer(self._seconds_to_wait, self.flush)
            self._timer.daemon = True
            self._timer.start()
            self._seconds_to_wait *= 2
            atexit.register(self.flush)

    def flush(self) -> None:
        """Write the shared lines that are due."""
        with self._lock:
            if self._timer is not None:
                self._timer.cancel()
                atexit.unregister(self.flush)
            for outcome, totals in self._due.items():
                _write(outcome.line(totals, is_shared=True))
            self._timer, self._due = None, {}


class _Outcome(NamedTuple):
    """What became of an optimizer, in words. Optimizers with the same outcome can share a line."""

    verb: str
    subject: str
    # True if only their gradients will show which parameters are tables, and so have less state.
    is_upper_bound: bool
    refusals: str

    @classmethod
    def of(
        cls,
        optimizer: Optimizer,
        replaced: type | None,
        options: Mapping[str, Any],
        refusals: Mapping[str, str],
    ) -> "_Outcome":
        subject = class_path(replaced or type(optimizer))
        if replaced and replaced not in TORCH_COUNTERPARTS:
            ours = next(base for base in type(optimizer).__mro__ if base.__module__.startswith("adamite."))
            subject += f" by {class_path(ours)}"
        listed = ", ".join(f"{key}={value!r}" for key, value in options.items()) or "no options"
        refused = "".join(f". It cannot take {key}: {reason}" for key, reason in refusals.items())
        verb = "replaced" if replaced else "built"
        return cls(verb, f"{subject}, with {listed}", options.get("sparse") == "rowwise", refused)

    def line(self, totals: Mapping[str, int], is_shared: bool) -> str:
        size = totals["bytes"]
        unit = min(3, (len(str(size)) - 1) // 3)
        amount = f"{size / 1000**unit:.{min(unit, 1)}f} {('bytes', 'kB', 'MB', 'GB')[unit]}"
        count = f"{totals['optimizers']:,} more of " if is_shared else ""
        return (
            f"{self.verb} {count}{self.subject}; {'their' if is_shared else 'its'} state takes "
            f"{'at most ' * self.is_upper_bound}{amount} for {totals['elements']:,} parameters{self.refusals}"
        )


def _measure(optimizer: Optimizer) -> Counter[str]:
    """Count this rank's trained elements, and the bytes of state that they will have once all are stepped."""
    totals = Counter(optimizers=1)
    for _, _, group, param, _ in listings(optimizer.param_groups, optimizer.state):
        if param.requires_grad and not is_lazy(param):
            totals["elements"] += shards.local(param).numel()
            totals["bytes"] += optimizer._state_bytes(param, group)
    return totals


def _nearest_class(kind: type) -> type:
    """Choose the class to recommend: the one that computes the same, has a like name, or else AdamW."""
    for base in kind.__mro__:
        if same := TORCH_COUNTERPARTS.get(base) or third_party_counterpart(base):
            return cast(type, same)
    classes = *TORCH_COUNTERPARTS.values(), *THIRD_PARTY_COUNTERPARTS.values()
    namesakes = [ours for ours in classes if ours.__name__.lower() in kind.__name__.lower()]
    return cast(type, max(namesakes, key=lambda ours: len(ours.__name__), default=AdamW))


def class_path(kind: type) -> str:
    """Name a class as a script would import it."""
    for inner, public in (("torch.optim.", "torch.optim"), ("adamite.optimizers.", "adamite")):
        if kind.__module__.startswith(inner):
            return f"{public}.{kind.__qualname__}"
    return f"{kind.__module__}.{kind.__qualname__}"


def _write(message: str) -> None:
    if sys.stderr is not None:
        # A single write keeps the lines of several ranks from running into each other.
        sys.stderr.write(f"adamite: {message}\n")
