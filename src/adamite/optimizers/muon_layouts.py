"""The `"layouts"` of a group of Muon, and the split between Muon and AdamW that a checkpoint has.

`muon_groups` writes that key. It maps the name of each parameter that needs one to the fields of its `Layout`
that differ from the default, as in `{"c_attn.weight": {"outputs": 1, "parts": [768, 768, 768]}}`.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

from torch import Tensor

from adamite.kernels.batch import Batch
from adamite.kernels.stacked import LAYOUT, PROCESS_GROUP
from adamite.maths.layouts import DEFAULT_LAYOUT, Layout
from adamite.maths.tracing.groups import Group
from adamite.optimizers import values
from adamite.optimizers.muon_settings import uses_muon

LAYOUTS = "layouts"

_FIELD_CHECKS: dict[str, values.Check] = {
    "batched": values.flag,
    "outputs": values.whole_number,
    "parts": lambda name, sizes: [values.whole_number(name, size) for size in sizes],
}


def checked(key: str, value: Any) -> dict[str, dict[str, Any]]:
    """Return a group's layouts as plain values. A saved group has them as JSON."""
    layouts = json.loads(value) if isinstance(value, str) else value
    try:
        return {
            name: {
                field: _FIELD_CHECKS[field](f"{key}[{name!r}][{field!r}]", x) for field, x in fields.items()
            }
            for name, fields in layouts.items()
        }
    except (AttributeError, KeyError):
        raise TypeError(f"{key} must map names to dicts with some of {[*_FIELD_CHECKS]}: {value!r}") from None


def encode(saved: Group) -> None:
    """Make a saved group's layouts one string. A distributed checkpoint would save each field by itself."""
    if LAYOUTS in saved:
        saved[LAYOUTS] = json.dumps(checked(LAYOUTS, saved[LAYOUTS]))


def check(group: Group, own_names: Sequence[str] | None = None) -> None:
    """Refuse layouts that do not fit the parameters. `own_names` are this rank's, under ZeRO."""
    if layouts := checked(LAYOUTS, group.get(LAYOUTS, {})):
        if unknown := layouts.keys() - {*group.get("param_names", ())}:
            raise ValueError(f"{LAYOUTS} has {min(unknown)!r}, which is not among the group's param_names")
        for name, param in zip(_names(group, own_names), group["params"]):
            _layout_of(name, param, layouts)


def names_under_zero(group: Group, whole_groups: Sequence[Group]) -> list[str]:
    """Find the names of this rank's parameters in the groups of the ZeroRedundancyOptimizer."""
    named = (zip(whole["params"], whole.get("param_names", ())) for whole in whole_groups)
    names = {id(param): name for pairs in named for param, name in pairs}
    return [names[id(param)] for param in group["params"] if id(param) in names]


def _names(group: Group, own_names: Sequence[str] | None) -> Sequence[str]:
    names = group.get("param_names", ()) if own_names is None else own_names
    if len(names) != len(group["params"]):
        raise ValueError(
            f"a group with {LAYOUTS} needs the name of each parameter, but has {len(group['params'])} params "
            f"and {len(names)} param_names. If you leave out a parameter, leave out its name too"
        )
    return names


def _layout_of(name: str, param: Tensor, layouts: Mapping[str, Mapping[str, Any]]) -> Layout:
    if (fields := layouts.get(name)) is None:
        return DEFAULT_LAYOUT
    layout, shape = Layout(**{**fields, "parts": (*fields.get("parts", ()),)}), param.shape
    dim = layout.output_dim(shape)
    if not layout.is_batch(shape) <= dim < len(shape) or (layout.parts and sum(layout.parts) != shape[dim]):
        raise ValueError(f"the layout {fields} does not fit parameter {name!r}, of shape {(*shape,)}")
    return layout


def regrouped(
    batch: Batch, groups: Sequence[Group], own_names: Mapping[int, Sequence[str]], process_group: Any
) -> Batch:
    """Give each run of parameters with one layout a copy of their group, in which the engine finds that."""
    starts = [*accumulate([len(group["params"]) for group in groups], initial=0)]
    group_ids: list[int] = []
    runs: list[tuple[int, Layout]] = []
    for param, position, group_id in zip(batch.params, batch.positions, batch.group_ids):
        layout, group = DEFAULT_LAYOUT, groups[group_id]
        if layouts := group.get(LAYOUTS):
            names = _names(group, own_names.get(group_id))
            layout = _layout_of(names[position - starts[group_id]], param, layouts)
        if not runs or runs[-1] != (group_id, layout):
            runs.append((group_id, layout))
        group_ids.append(len(runs) - 1)
    options = [batch.options[group_id] for group_id, _ in runs]
    copies = [groups[group_id] | {LAYOUT: layout, PROCESS_GROUP: process_group} for group_id, layout in runs]
    return replace(batch, group_ids=group_ids, options=options, groups=copies)


def split_as_saved(live_groups: list[Group], saved_groups: list[Group]) -> list[Group]:
    """Return copies of the groups with the checkpoint's split, or the groups themselves if that is the same.

    The state of one algorithm is of no use to the other, so a run can go on only with the split that it had.
    """
    live, saved = _algorithm_by_name(live_groups), _algorithm_by_name(saved_groups)
    have_same_kinds = [*map(uses_muon, live_groups)] == [*map(uses_muon, saved_groups)]
    if live == saved or live.keys() != saved.keys() or not have_same_kinds:
        return live_groups
    for group in saved_groups:
        # `set_state_dict` has by now arranged `params` as in the live groups, and lost the other state.
        if any(isinstance(key, str) for key in group["params"]) and group["params"] != group["param_names"]:
            name = next(name for name in live if live[name] != saved[name])
            raise ValueError(
                f"the checkpoint has another split between Muon and AdamW, as for {name!r}. A distributed "
                "load needs an optimizer whose groups have the checkpoint's param_names"
            )
    if any(len(x["params"]) != len(x["param_names"]) for x in (*live_groups, *saved_groups)):
        return live_groups
    params = {
        name: param for group in live_groups for name, param in zip(group["param_names"], group["params"])
    }
    return [
        {key: value for key, value in group.items() if key != LAYOUTS}
        | {"params": [params[name] for name in its["param_names"]], "param_names": its["param_names"]}
        for group, its in zip(live_groups, saved_groups)
    ]


def _algorithm_by_name(groups: Sequence[Group]) -> dict[str, bool]:
    """Tell for each name whether Muon has it. The result is empty unless all groups have unique names."""
    pairs = [(name, uses_muon(group)) for group in groups for name in group.get("param_names", ())]
    is_usable = all("param_names" in group for group in groups) and len(dict(pairs)) == len(pairs)
    return dict(pairs) if is_usable else {}


def warnings_for_load(index: int, loaded: Group, live: Group) -> list[str]:
    # The names may differ, as by a wrapper's prefix.
    old, new = ([*map(x.get(LAYOUTS, {}).get, x.get("param_names", ()))] for x in (live, loaded))
    if old == new or not any(old + new):
        return []
    return [
        f"the checkpoint sees the weights of parameter group {index} as other matrices than this optimizer "
        f"did, and the run goes on with the checkpoint's {LAYOUTS}"
    ]
