"""What the callbacks for Lightning and for Transformers share."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from adamite import _torch
from adamite.engine import shards
from adamite.maths.formats.storage import as_real
from adamite.optimizers.base import check_model, innermost
from adamite.optimizers.schedule_free import AdamWScheduleFree
from adamite.state import masters
from adamite.tools import ema, weights
from adamite.tools.owners import ParamOwners

# The names under which the two sets of weights are saved.
EMA, FLOAT32 = "ema", "float32"


def checked_owners(model: Module, optimizers: Sequence[Optimizer], caller: str) -> ParamOwners:
    """Raises for what could not be saved, so that a run can be refused as it starts."""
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
def in_state_dict(name: str, model: Module, owners: ParamOwners) -> Iterator[set[Tensor]]:
    """Within this block, the state dict of the model and of its parts has the `EMA` or `FLOAT32` weights.

    So a framework can save them in its own way. The parameters are not touched, because a change of dtype
    would cut them off from DDP. The copies are on the host, unless they are sharded.

    Yields:
        The parameters that have such a value, until a state dict has been given it.
    """
    owners.refuse_while_ema_is_held()
    readers: dict[Tensor, Callable[[], Tensor]]
    readers = {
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


def schedule_free(optimizers: Sequence[Any]) -> list[AdamWScheduleFree]:
    return [x for x in map(innermost, optimizers) if isinstance(x, AdamWScheduleFree)]


def fingerprint(model: Module) -> list[int]:
    """It changes when the model gets other weights, to which an average does not belong.

    It stays when they are moved, widened or written again as they were, which DDP does.
    """
    shards.reshard(model)
    parts = (
        shards.local(param.detach()) for param in model.parameters() if not (is_lazy(param) or param.is_meta)
    )
    return [int(as_real(part).float().view(torch.int32).sum()) for part in parts]


def whole(value: Any) -> Any:
    """Every rank has to make this call."""
    return value.full_tensor().cpu() if shards.is_distributed(value) else value


def wrap(owner: object, method: str, wrapper: Any, trainer: object) -> Any:
    """Have this one object's method call a callback's `wrapper(trainer, method, …)`.

    Returns the callback whose wrapper this one replaces, if there is one.
    """
    current, earlier = getattr(owner, method), None
    if isinstance(current, partial) and getattr(current.func, "__func__", None) is wrapper.__func__:
        earlier, current = getattr(current.func, "__self__", None), current.args[1]
    setattr(owner, method, partial(wrapper, trainer, current))
    return earlier
