"""The parts that the callbacks for Lightning and for Transformers share.

Both evaluate with the EMA, and save the EMA and the float32 weights beside the framework's own checkpoint.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from adamite import _torch
from adamite.engine import shards
from adamite.maths.formats.dtypes import as_real
from adamite.optimizers.base import check_model, innermost
from adamite.optimizers.schedule_free import AdamWScheduleFree
from adamite.state import masters
from adamite.tools import ema, weights
from adamite.tools.owners import ParamOwners, Readers

# The names under which the two sets of weights are saved.
EMA, FLOAT32 = "ema", "float32"


class EMASwapper:
    """The base of a callback that swaps the EMA into the model at one event and out again at a later one."""

    # The open block, while the EMA is in the model.
    _swap: ExitStack | None = None

    def _ema_block(self, trainer: Any) -> AbstractContextManager[None] | None:
        """Return a block in which the model has the EMA, or None if these weights have no EMA."""
        raise NotImplementedError

    def _swap_in(self, trainer: Any) -> None:
        if (block := self._ema_block(trainer)) is not None:
            swap = ExitStack()
            swap.enter_context(block)
            self._swap = swap

    def _swap_out(self, trainer: Any) -> None:
        if self._swap is not None:
            swap, self._swap = self._swap, None
            swap.close()
            self._after_swap_out(trainer)

    def _after_swap_out(self, trainer: Any) -> None:
        """Let a subclass look at the model once it has its real weights back."""

    @contextmanager
    def _real_weights(self, trainer: Any) -> Iterator[None]:
        """Suspend the swap for a block, because a framework may save in the middle of an evaluation."""
        was_swapped = self._swap is not None
        self._swap_out(trainer)
        try:
            yield
        finally:
            if was_swapped:
                self._swap_in(trainer)


def checked_owners(model: Module, optimizers: Sequence[Optimizer], caller: str) -> ParamOwners:
    """Index the optimizers' parameters. Raise if they cannot be saved, so that a run fails as it starts."""
    try:
        owners = ParamOwners([optimizers], caller)
    except TypeError as error:
        raise TypeError(f"{error}. Start the script with `adamite run`, or call adamite.patch()") from None
    if any(map(_torch.is_fsdp1_shard, owners.params)):
        raise ValueError(f"{caller} cannot gather the weights of FullyShardedDataParallel; use FSDP2")
    check_model(model, owners.params)
    owners.wait_for_offloaded_state()
    return owners


@contextmanager
def substitute_in_state_dict(name: str, model: Module, owners: ParamOwners) -> Iterator[set[Tensor]]:
    """Make the state dicts of the model and of its submodules return the `EMA` or the `FLOAT32` weights.

    Within the block, a framework can thus save those in its own way. The parameters are not touched, because
    a change of dtype would cut them off from DDP. The copies are on the host, unless they are sharded.

    Yields:
        The parameters whose substitute no state dict has returned yet. The set shrinks as they are read.
    """
    owners.refuse_while_ema_is_held()
    readers: Readers = {
        param: param.detach().float
        for param in owners.params
        if masters.is_narrow(param) and param.requires_grad
    }
    readers |= owners.readers(weights.has_master, weights.read_weight)
    if name == EMA:
        readers |= owners.readers(ema.has_ema, ema.read_ema)
    values = {
        param: read() if shards.is_distributed(param) else read().cpu() for param, read in readers.items()
    }

    unread = set(values)

    def replace(module: Module, state_dict: dict[str, Any], prefix: str, metadata: Any) -> None:
        for key, param in module.named_parameters(prefix[:-1], recurse=False, remove_duplicate=False):
            if param in values and key in state_dict:
                state_dict[key] = values[param]
                unread.discard(param)

    with ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_state_dict_post_hook(replace))
        yield unread


def schedule_free_optimizers(optimizers: Sequence[Any]) -> list[AdamWScheduleFree]:
    return [inner for inner in map(innermost, optimizers) if isinstance(inner, AdamWScheduleFree)]


def fingerprint(model: Module) -> list[int]:
    """Return a checksum of each weight, to notice when the EMA no longer belongs to the model's weights.

    The checksums stay the same when the weights are moved, widened or rewritten unchanged, which DDP does.
    """
    shards.reshard(model)
    parts = (
        shards.local(param.detach()) for param in model.parameters() if not (is_lazy(param) or param.is_meta)
    )
    return [int(as_real(part).float().view(torch.int32).sum()) for part in parts]


def gather_full(value: Any) -> Any:
    """Gather a DTensor on the host, and return any other value as it is. Every rank has to call this."""
    return value.full_tensor().cpu() if shards.is_distributed(value) else value


def wrap_method(owner: object, method: str, wrapper: Any, trainer: object) -> Any:
    """Make one object's method call a callback's `wrapper(trainer, original_method, ...)`.

    If another callback of the same class has wrapped it, replace that wrapper and return that callback.
    """
    current, earlier = getattr(owner, method), None
    if isinstance(current, partial) and getattr(current.func, "__code__", None) is wrapper.__code__:
        earlier, current = getattr(current.func, "__self__", None), current.args[1]
    setattr(owner, method, partial(wrapper, trainer, current))
    return earlier
