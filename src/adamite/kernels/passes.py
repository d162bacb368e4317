"""Passes: the elementwise parts of an update that cannot be fused as a whole.

A pass is a small rule that the ordinary kernels run. Its state is a parameter's real state together with
scratch tensors, which it only reads. So a pass has the speed, the formats and the options of any fused step.
`Unfused` stores a rule's results with one, and `Stacked` makes one before its products and one after them.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from adamite.kernels import memory
from adamite.kernels.batch import Batch, Options, State
from adamite.kernels.tensor_ops import load_store
from adamite.maths.formats.slots import PACKED_MOMENTS, PARAM, SLOTS
from adamite.maths.formats.storage import Formats
from adamite.maths.rule import Rule, rule_of

# Below this many elements, planning a pass takes longer than storing with tensor ops.
_FEWEST_ELEMENTS = 1 << 14
# Goes before the key of each result. A NUL character keeps it apart from the keys of a user's rule.
_NEW = "\0new "


def batch_for(
    batch: Batch, options: Mapping[int, Options], states: list[State], params: Sequence[Tensor] = ()
) -> Batch:
    """Make the batch of a pass over the same gradients. It writes `params`, or else the same weights."""
    return Batch(
        params or batch.params,
        batch.grads,
        states,
        batch.positions,
        batch.group_ids,
        options,
        batch.groups,
        batch.shards,
    )


def pays_for_storing(weight: Tensor, formats: Formats, options: Options) -> bool:
    """Tell whether a pass can store an unfused rule's results, and is quicker at it than tensor ops."""
    return (
        weight.numel() >= _FEWEST_ELEMENTS
        and options.wants_fused_kernel
        and not load_store.can_update_in_place(formats)
        # Adam's state has rules of its own, such as one dtype for all its arrays.
        and not options.rule.traits.adam_moments
        and not weight.is_complex()
        and memory.span(weight) is not None
    )


def storing(batch: Batch, formats: Formats, results: Mapping[str, Tensor]) -> Batch:
    """Make the pass that rounds and stores the new weight and arrays of the batch's only parameter."""
    (weight,), (state,), (group_id,) = batch.params, batch.states, batch.group_ids
    arrays = [key for key, _ in formats.state if key not in SLOTS]
    pair = formats.pair if PACKED_MOMENTS.key in formats.stored else ()
    options = batch.options[group_id]._replace(
        rule=_storing_rule((*pair, *arrays), pair, formats.entropy_key)
    )
    state, taken = dict(state), {weight.data_ptr()}
    for key, result in results.items():
        # The kernels need each tensor to have memory of its own, in the order of the weight's.
        fits = result.dtype == formats.compute and result.device == weight.device and memory.span(result)
        if not (fits and memory.same_layout(weight, result)) or result.data_ptr() in taken:
            result = torch.empty_like(weight, dtype=formats.compute).copy_(result)
        state[_NEW + key] = result
        taken.add(result.data_ptr())
    return batch_for(batch, {group_id: options}, [state])


@functools.cache
def _storing_rule(keys: tuple[str, ...], pair: tuple[str, ...], entropy_key: str | None) -> Rule:
    class Store:
        packed_pair = pair

        @staticmethod
        def first_state(p: Tensor, group: Mapping[str, Any]) -> dict[str, Tensor]:
            # The formats take the first array that starts at zero for the entropy of their random bits.
            return {
                key: torch.zeros_like(p) if key in (*pair, entropy_key) else torch.ones_like(p)
                for key in (*keys, *(_NEW + key for key in (PARAM, *keys)))
            }

        @staticmethod
        def update_rule(p: Tensor, g: Tensor, state: dict[str, Tensor], group: Mapping[str, Any]) -> Tensor:
            for key in keys:
                state[key] = state[_NEW + key]
            return state[_NEW + PARAM]

    return rule_of(Store)
