"""The `"layouts"` of a group of Muon, and the split between Muon and AdamW that a checkpoint has.

`muon_groups` writes that key. It maps the name of each parameter that needs one to the fields of its `Layout`
that differ from the default, as in `{"c_attn.weight": {"outputs": 1, "parts": [768, 768, 768]}}`.
"""

import json
import re
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

from torch import Tensor

from adamite import _torch
from adamite.kernels.batch import Batch
from adamite.kernels.stacked import LAYOUT, PROCESS_GROUP
from adamite.maths.layouts import DEFAULT_LAYOUT, Layout
from adamite.maths.tracing.groups import Group
from adamite.optimizers import values
from adamite.optimizers.muon_settings import uses_muon

LAYOUTS = "layouts"

# The components that wrappers add to a parameter's name.
_WRAPPERS = re.compile(rf"^(module\.)+|\b({'|'.join(_torch.WRAPPED_MODULE_NAMES)})\.")


class FoundLayouts(dict[str, Any]):
    """The layouts that `muon_groups` has found, which still know the parameters that their names mean.

    Users filter, sort and divide its groups before they build the optimizer, often without the names.
    """

    def __init__(self, layouts: Mapping[str, Any], params: Mapping[str, Tensor]) -> None:
        super().__init__(layouts)
        self.params = params

    def __reduce__(self) -> tuple[Any, ...]:
        """Save no parameters, and only a class that `torch.load` accepts. Other optimizers keep this key."""
        return OrderedDict, ([*self.items()],)


def settle(group: Group, found: FoundLayouts) -> None:
    """Give a group the names of the parameters that it really has, and a plain dict of their layouts."""
    names = {id(param): name for name, param in found.params.items()}
    if all(id(param) in names for param in group["params"]):
        group["param_names"] = [names[id(param)] for param in group["params"]]
    unused = found.params.keys() - {*group.get("param_names", ())}
    group[LAYOUTS] = {name: fields for name, fields in found.items() if name not in unused}


def checked(key: str, value: Any) -> dict[str, dict[str, Any]]:
    """Return a group's layouts as plain values. A saved group has them as JSON."""
    layouts = json.loads(value) if isinstance(value, str) else value
    if not isinstance(layouts, Mapping):
        raise TypeError(f"{key} must map names to dicts, not {value!r}")
    return {name: _checked_fields(name, fields) for name, fields in layouts.items()}


def _checked_fields(name: str, fields: Any) -> dict[str, Any]:
    if not (isinstance(fields, Mapping) and fields.keys() <= _FIELD_CHECKS.keys()):
        raise TypeError(f"{LAYOUTS}[{name!r}] must be a dict with some of {[*_FIELD_CHECKS]}, not {fields!r}")
    return {key: _FIELD_CHECKS[key](f"{LAYOUTS}[{name!r}][{key!r}]", value) for key, value in fields.items()}


def _sizes(name: str, sizes: Any) -> list[int]:
    return [values.whole_number(name, values.positive(name, size)) for size in sizes]


_FIELD_CHECKS: dict[str, values.Check] = {
    "batched": values.flag,
    "outputs": values.whole_number,
    "parts": _sizes,
}


def encode(saved: Group) -> None:
    """Make a saved group's layouts one string. A distributed checkpoint would save each field by itself."""
    if LAYOUTS in saved:
        layouts = checked(LAYOUTS, saved[LAYOUTS])
        saved[LAYOUTS] = json.dumps({x: layouts[x] for x in saved.get("param_names", ()) if x in layouts})


def check(group: Group, places: Sequence[int] | None = None) -> None:
    """Refuse layouts that do not fit the parameters. `places` are those from `places_under_zero`."""
    if layouts := checked(LAYOUTS, group.get(LAYOUTS, {})):
        if unknown := layouts.keys() - {*group.get("param_names", ())}:
            raise ValueError(f"{LAYOUTS} has {min(unknown)!r}, which is not among the group's param_names")
        for index, param in enumerate(group["params"]):
            _layout_of(_name(group, index, places), param, layouts)


def places_under_zero(group: Group, whole: Group) -> list[int]:
    """Find where each of this rank's parameters stands in the group of the ZeroRedundancyOptimizer."""
    places = {id(param): place for place, param in enumerate(whole["params"])}
    return [places[id(param)] for param in group["params"]]


def _name(group: Group, index: int, places: Sequence[int] | None) -> str:
    names: Sequence[str] = group.get("param_names", ())
    if places is None and len(names) != len(group["params"]):
        raise ValueError(
            f"a group with {LAYOUTS} needs the name of each parameter, but has {len(group['params'])} params "
            f"and {len(names)} param_names. If you leave out a parameter, leave out its name too"
        )
    return names[index if places is None else places[index]]


def _layout_of(name: str, param: Tensor, layouts: Mapping[str, Mapping[str, Any]]) -> Layout:
    if (fields := layouts.get(name)) is None:
        return DEFAULT_LAYOUT
    fields, shape = _checked_fields(name, fields), param.shape
    layout = Layout.from_fields(fields)
    dim, first_dim = layout.output_dim(shape), 1 if layout.is_batch(shape) else 0
    if not first_dim <= dim < len(shape) or (layout.parts and sum(layout.parts) != shape[dim]):
        raise ValueError(f"the layout {fields} does not fit parameter {name!r}, of shape {(*shape,)}")
    return layout


def regrouped(
    batch: Batch, groups: Sequence[Group], places: Mapping[int, Sequence[int]], process_group: Any
) -> Batch:
    """Give each run of parameters with one layout a copy of their group, in which the engine finds that."""
    starts = [*accumulate([len(group["params"]) for group in groups], initial=0)]
    group_ids: list[int] = []
    runs: list[tuple[int, Layout]] = []
    for param, position, group_id in zip(batch.params, batch.positions, batch.group_ids):
        layout, group = DEFAULT_LAYOUT, groups[group_id]
        if layouts := group.get(LAYOUTS):
            name = _name(group, position - starts[group_id], places.get(group_id))
            layout = _layout_of(name, param, layouts)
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
    is_other_split = live != saved and live.keys() == saved.keys()
    for group in saved_groups:
        # `set_state_dict` lists the parameters by name as the live groups have them, and drops the state of
        # the other algorithm. If some have moved both ways, it also leaves one group without its settings.
        is_rearranged = any(isinstance(key, str) for key in group["params"]) and (
            len(group) == 1 or (is_other_split and group["params"] != group["param_names"])
        )
        if is_rearranged:
            raise ValueError(
                "the checkpoint has another split between Muon and AdamW. A distributed load needs an "
                "optimizer whose groups have the checkpoint's param_names"
            )
    have_same_kinds = [*map(uses_muon, live_groups)] == [*map(uses_muon, saved_groups)]
    are_named = all(len(x["params"]) == len(x.get("param_names", ())) for x in (*live_groups, *saved_groups))
    if not (is_other_split and have_same_kinds and are_named):
        return live_groups
    named = (zip(group["param_names"], group["params"]) for group in live_groups)
    params = {_unwrapped(name): param for pairs in named for name, param in pairs}
    return [
        {key: value for key, value in group.items() if key != LAYOUTS}
        | {"params": [params[_unwrapped(x)] for x in its["param_names"]], "param_names": its["param_names"]}
        for group, its in zip(live_groups, saved_groups)
    ]


def _unwrapped(name: str) -> str:
    return _WRAPPERS.sub("", _WRAPPERS.sub("", str(name)))  # A prefix may stand behind another.


def _algorithm_by_name(groups: Sequence[Group]) -> dict[str, bool]:
    """Tell for each name whether Muon has it. The result is empty unless all groups have unique names."""
    pairs = [
        (_unwrapped(name), uses_muon(group)) for group in groups for name in group.get("param_names", ())
    ]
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
