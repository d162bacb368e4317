"""Which optimizer holds each of a model's parameters, when there are several or ZeRO has shared them out."""

import sys
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from adamite.engine.listing import describe
from adamite.kernels import offload
from adamite.kernels.batch import Options, State
from adamite.maths.formats.slots import StateOptions
from adamite.maths.rule import rule_of
from adamite.optimizers.adam import Adam
from adamite.optimizers.base import Optimizer as Ours
from adamite.optimizers.base import innermost, unwrapped

Optimizers: TypeAlias = Optimizer | Sequence[Optimizer]

_NO_OPTIONS = Options(rule_of(Adam), StateOptions())
_NAMES_SHOWN = 5


class Held(NamedTuple):
    """`optimizer` is None, and `state` empty, unless one of Adamite's holds the parameter on this rank."""

    param: Tensor
    state: State
    options: Options
    optimizer: Ours | None = None
    position: int = 0

    def name(self) -> str:
        assert self.optimizer is not None
        return describe(self.optimizer.param_groups, self.position)


class Holdings:
    """What some optimizers hold. At least one has to be Adamite's, by itself or inside ZeRO.

    Attributes:
        ours: Adamite's optimizers on this rank.
        held: By the parameter's `id`, once for each optimizer and group that lists it.
    """

    def __init__(self, given: Sequence[Optimizers], caller: str) -> None:
        listed = [innermost(x) for each in given for x in (each if isinstance(each, Sequence) else [each])]
        self._caller = caller
        self.ours: list[Ours] = []
        self.held: dict[int, list[Held]] = {}
        self._zeros: list[Any] = []
        for optimizer in listed:
            local = optimizer.optim if _is_zero(optimizer) else optimizer
            if isinstance(local, Ours) or not isinstance(local, Optimizer):
                self._add_ours(unwrapped(local, caller))
                self._zeros += [optimizer] if local is not optimizer else []
        if not self.ours:
            unwrapped(listed[0] if listed else None, caller)
        for optimizer in listed:
            for group in optimizer.param_groups:
                options = (
                    optimizer.optim._options_for_group(group) if optimizer in self._zeros else _NO_OPTIONS
                )
                for param in group["params"]:
                    self.held.setdefault(id(param), [Held(param, {}, options)])

    def _add_ours(self, optimizer: Ours) -> None:
        self.ours.append(optimizer)
        members = [
            (p, optimizer._options_for_group(group))
            for group in optimizer.param_groups
            for p in group["params"]
        ]
        for position, (param, options) in enumerate(members):
            held = Held(param, optimizer.state.get(param, {}), options, optimizer, position)
            self.held.setdefault(id(param), []).append(held)

    @property
    def params(self) -> list[Tensor]:
        return [each[0].param for each in self.held.values()]

    @property
    def has_ema(self) -> bool:
        return any(held.options.state.ema for each in self.held.values() for held in each)

    def wait_for_offloaded_state(self) -> None:
        offload.wait_for(x for each in self.held.values() for held in each for x in held.state.values())

    def refuse_while_ema_is_held(self) -> None:
        for optimizer in self.ours:
            optimizer._runtime_state.refuse_while_ema_is_held(f"{self._caller}()")

    def readers(
        self, has_value: Callable[[Held], object], read: Callable[[Held], Tensor]
    ) -> dict[Tensor, Callable[[], Tensor]]:
        """For each parameter that has a value, on any rank of ZeRO, a function that gives it.

        Under ZeRO all ranks have to call this, and then the functions in their order.
        """
        found = [next(filter(has_value, each), None) for each in self.held.values()]
        local = {held.param: partial(read, held) for held in found if held is not None}
        shared: dict[Tensor, Callable[[], Tensor]] = {}
        for zero in self._zeros:
            params = [param for group in zero.param_groups for param in group["params"]]
            of_each_rank: list[Any] = [None] * zero.world_size
            own = [index for index, param in enumerate(params) if param in local]
            torch.distributed.all_gather_object(of_each_rank, own, group=zero.process_group)
            for rank, indices in enumerate(of_each_rank):
                for param in map(params.__getitem__, indices):
                    shared[param] = partial(_from_rank, zero, rank, param, local.get(param))
        return {param: reader for param, reader in local.items() if param not in shared} | shared

    def warn_of_the_rest(self, model: Module, stacklevel: int) -> None:
        rest = [name for name, p in model.named_parameters() if p.requires_grad and id(p) not in self.held]
        if rest:
            warnings.warn(
                f"{self._caller}() uses the model's own values of {some(rest)}, which no optimizer that it "
                "was given holds. Pass every optimizer that trains the model, or the ZeroRedundancyOptimizer "
                "itself, or else freeze these parameters",
                stacklevel=stacklevel + 1,
            )


def _is_zero(optimizer: object) -> bool:
    # Importing its module would take long, and no instance can exist unless that has been done.
    return isinstance(
        optimizer, getattr(sys.modules.get("torch.distributed.optim"), "ZeroRedundancyOptimizer", ())
    )


def _from_rank(zero: Any, rank: int, param: Tensor, read: Callable[[], Tensor] | None) -> Tensor:
    value = param.new_empty(param.shape, dtype=torch.promote_types(param.dtype, torch.float32))
    if read is not None:
        value.copy_(read())
    torch.distributed.broadcast(value, group=zero.process_group, group_src=rank)
    return value


def some(names: Sequence[str]) -> str:
    more = f" ({len(names)} keys in all)" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(map(repr, names[:_NAMES_SHOWN])) + more
