"""What a class can declare about its rule, beyond what a trace finds out."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple


class Traits(NamedTuple):
    """Facts about one particular `first_state` and `update_rule`. The defaults are safe for any rule.

    The class that defines both functions returns these from a class method `_rule_traits`. A subclass that
    replaces either function goes back to the defaults.

    Attributes:
        name: The algorithm's name in messages, if that is not the name of the class.
        adam_moments: The keys of the two moments, if the state is exactly that of torch's Adam.
        supports_rowwise: Whether the update accepts a second moment with one value for each row.
        dynamo_can_trace: Whether `torch.compile` may be given the update itself.
        matches_torch_fused: Whether torch's fused Adam operator computes the same update.
        widens_0d_weights: Whether a 0-d weight is updated in float64. torch would otherwise promote it half
            way through the update, where it meets a float64 scalar.
        refuses_division_by_zero: Whether a scalar that divides by zero is an error, and never infinity.
        is_elementwise: Given a group, whether the update can take one shard of a tensor by itself.
        may_flush: Given a group, whether denormal numbers may be taken for zero.
        needs_count: Given a group, whether the update reads `step`. By default it always may. If it does not,
            a state has `step` only where stochastic rounding or an EMA needs it.
        needs_float32: Given a group, whether its state would go wrong in 16 bits.
        sparse_problem: Given a group, says why a sparse gradient could not give the result of its dense form,
            or returns None. A rule that has this takes sparse gradients without the option `sparse`.
        is_factored: Whether it is Adafactor's, and so takes the tensors that its namesakes do. It refuses
            complex parameters and sparse gradients, and takes a flat piece of the model for a vector.
        counts_steps: False for a rule that only prepares an update, and so leaves `step` as it is.
        counts_on_device: Whether its own kernel keeps `step` on a GPU, as a traced rule with sums does.
        kernel: An `Unfused` class that makes the update in place of the rule, unless it names an obstacle.
    """

    name: str | None = None
    adam_moments: tuple[str, ...] = ()
    supports_rowwise: bool = False
    dynamo_can_trace: bool = False
    matches_torch_fused: bool = False
    widens_0d_weights: bool = False
    refuses_division_by_zero: bool = False
    is_elementwise: Callable[[Mapping[str, Any]], bool] | None = None
    may_flush: Callable[[Mapping[str, Any]], Any] | None = None
    needs_count: Callable[[Mapping[str, Any]], Any] | None = None
    needs_float32: Callable[[Mapping[str, Any]], Any] | None = None
    sparse_problem: Callable[[Mapping[str, Any]], str | None] | None = None
    is_factored: bool = False
    counts_steps: bool = True
    counts_on_device: bool = False
    kernel: Any = None
