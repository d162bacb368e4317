"""Finding which optimizer owns each of a model's parameters.

A model may have several optimizers, and under ZeRO each rank has the state of only some parameters.
`weights.py`, `ema.py` and the callbacks read master weights and EMAs through `ParamOwners`, which hides both.
"""

import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.nn import Module

from adamite.engine.listing import describe, listings, params_in
from adamite.kernels import offload
from adamite.kernels.batch import Options, State
from adamite.maths.formats.slots import StateOptions
from adamite.maths.rule import rule_of
from adamite.optimizers.adam import Adam
from adamite.optimizers.base import Optimizer, innermost, unwrapped

Optimizers: TypeAlias = torch.optim.Optimizer | Sequence[torch.optim.Optimizer]
# For each parameter, a function that computes a value for it, such as its EMA, when that is needed.
Readers: TypeAlias = dict[Tensor, Callable[[], Tensor]]

# The options of a parameter that belongs to an optimizer of another package.
_NO_OPTIONS = Options(rule_of(Adam), StateOptions())
_NAMES_SHOWN = 5


class OwnedParam(NamedTuple):
    """A parameter, with the state and the options that one optimizer has for it."""

    param: Tensor
    state: State
    options: Options
    # None if the owner is not Adamite's or is on another rank of ZeRO. `state` is then empty.
    optimizer: Optimizer | None = None
    position: int = 0

    def name(self) -> str:
        assert self.optimizer is not None
        return describe(self.optimizer.param_groups, self.position)


class ParamOwners:
    """The parameters of one or more optimizers, of which at least one is Adamite's or is ZeRO around one.

    Attributes:
        optimizers: Adamite's optimizers on this rank, without their wrappers.
        by_id: For each parameter's `id`, one item for each place where those optimizers list it, or else a
            single item without state.
    """

    def __init__(self, optimizers: Sequence[Optimizers], caller: str) -> None:
        """Index the parameters. `caller` is the name of the public function, for messages."""
        flattened = [
            innermost(optimizer)
            for argument in optimizers
            for optimizer in (argument if isinstance(argument, Sequence) else [argument])
        ]
        self._caller = caller
        self.optimizers: list[Optimizer] = []
        self.by_id: dict[int, list[OwnedParam]] = {}
        self._zeros: list[Any] = []
        for optimizer in flattened:
            local = optimizer.optim if _is_zero(optimizer) else optimizer
            # Other packages' optimizers are allowed. `unwrapped` raises for what is no optimizer at all.
            if isinstance(local, Optimizer) or not isinstance(local, torch.optim.Optimizer):
                self._add_with_state(unwrapped(local, caller))
                if local is not optimizer:
                    self._zeros.append(optimizer)
        if not self.optimizers:
            unwrapped(flattened[0] if flattened else None, caller)  # This raises the usual TypeError.
        for optimizer in flattened:
            self._add_without_state(optimizer)

    def _add_with_state(self, optimizer: Optimizer) -> None:
        self.optimizers.append(optimizer)
        for position, _, group, param, state in listings(optimizer.param_groups, optimizer.state):
            owned = OwnedParam(param, state, optimizer._options_for_group(group), optimizer, position)
            self.by_id.setdefault(id(param), []).append(owned)

    def _add_without_state(self, optimizer: Any) -> None:
        """Add the parameters that belong to another package's optimizer or to another rank of ZeRO."""
        for _, _, group, param, _ in listings(optimizer.param_groups, {}):
            if id(param) not in self.by_id:
                is_zero = optimizer in self._zeros
                options = optimizer.optim._options_for_group(group) if is_zero else _NO_OPTIONS
                self.by_id[id(param)] = [OwnedParam(param, {}, options)]

    def __iter__(self) -> Iterator[OwnedParam]:
        return chain.from_iterable(self.by_id.values())

    @property
    def params(self) -> list[Tensor]:
        return [owners[0].param for owners in self.by_id.values()]

    @property
    def has_ema(self) -> bool:
        return any(owned.options.state.ema for owned in self)

    def wait_for_offloaded_state(self) -> None:
        offload.wait_for(tensor for owned in self for tensor in owned.state.values())

    def refuse_while_ema_is_held(self) -> None:
        for optimizer in self.optimizers:
            optimizer._runtime_state.refuse_while_ema_is_held(f"{self._caller}()")

    def readers(
        self, has_value: Callable[[OwnedParam], object], read: Callable[[OwnedParam], Tensor]
    ) -> Readers:
        """Return a reader for each parameter that has a value on this rank or on another rank of ZeRO.

        Under ZeRO, every rank has to call this method and then the readers in order, because they broadcast.
        """
        chosen = [next(filter(has_value, owners), None) for owners in self.by_id.values()]
        local = {owned.param: partial(read, owned) for owned in chosen if owned is not None}
        broadcast: Readers = {}
        for zero in self._zeros:
            params = params_in(zero.param_groups)
            positions_by_rank: list[Any] = [None] * zero.world_size
            local_positions = [position for position, param in enumerate(params) if param in local]
            torch.distributed.all_gather_object(positions_by_rank, local_positions, group=zero.process_group)
            for rank, positions in enumerate(positions_by_rank):
                for param in map(params.__getitem__, positions):
                    broadcast[param] = partial(_broadcast, zero, rank, param, local.get(param))
        return {param: reader for param, reader in local.items() if param not in broadcast} | broadcast

    def warn_of_unowned(self, model: Module, stacklevel: int) -> None:
        """Warn if the model has trainable parameters that none of the optimizers lists."""
        unowned = [
            name
            for name, param in model.named_parameters()
            if param.requires_grad and id(param) not in self.by_id
        ]
        if unowned:
            warnings.warn(
                f"{self._caller}() uses the model's own values of {abbreviate(unowned)}, which no optimizer "
                "that it was given holds. Pass every optimizer that trains the model, or the "
                "ZeroRedundancyOptimizer itself, or else freeze these parameters",
                stacklevel=stacklevel + 1,
            )


def _is_zero(optimizer: object) -> bool:
    # Importing ZeRO's module is slow, and no instance can exist until somebody has imported it.
    return isinstance(
        optimizer, getattr(sys.modules.get("torch.distributed.optim"), "ZeroRedundancyOptimizer", ())
    )


def _broadcast(zero: Any, rank: int, param: Tensor, read: Callable[[], Tensor] | None) -> Tensor:
    """Return the value that `rank` has for `param`, in at least float32."""
    value = param.new_empty(param.shape, dtype=torch.promote_types(param.dtype, torch.float32))
    if read is not None:
        value.copy_(read())
    torch.distributed.broadcast(value, group=zero.process_group, group_src=rank)
    return value


def abbreviate(names: Sequence[str]) -> str:
    """List the first few names for a message, with the total if there are more."""
    total = f" ({len(names)} keys in all)" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(map(repr, names[:_NAMES_SHOWN])) + total
