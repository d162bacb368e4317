"""The rules that tell which weights Muon can take, and how each of them is stored."""

import re
from collections.abc import Iterator
from typing import Any, TypeAlias

from torch import Tensor, nn

from adamite.maths.layouts import Layout
from adamite.tools.muon_groups.tree import CONVOLUTIONS, TRANSPOSED_CONVOLUTIONS, Node, size_of

# The fields of a `Layout` that differ from its defaults.
Fields: TypeAlias = dict[str, Any]

# Only its name or its module's class tells that a bare parameter is a table or a scale, and not a linear map.
_TABLE_NAME = re.compile(
    r"(?<![a-z])(emb|pos|bias|log\b|tokens|latents|queries|codebook|prototype|table)"
    r"|(?<![a-z])(token|scale|alpha|gamma)$|^(latent_)?query$|^D$"
)
_TABLE_CLASS = re.compile(r"Embed|Norm|Bias|Codebook|Quantizer|Conv(olution|\dd)?$|Loss$")
_PATCH_EMBEDDING_NAME = re.compile(r"patch_emb(ed(ding|der)?s?)?\d*")
_EXPERTS_NAME = re.compile(r"expert|moe(?![a-z])")
_EXPERTS_CLASS = re.compile(r"Expert|Mo[eE](Layer|Block)?$")
_EXPERT_COUNT_NAME = re.compile(r"(moe_)?n(um)?_((local|routed|shared)_)?experts?")
_ROUTER_NAME = re.compile(r"(.*_)?router(_.*)?")
# A gated MLP has a `gate` too, so these names mean a router only beside experts.
_GATE_NAME = re.compile(r"(w_?|moe_|expert_)?gat(e|ing)(_weight|_network)?|wg")
_DOWN_PROJECTION_NAME = re.compile(r"down|out|^w_?o$|c_proj|2$")
# Images and waveforms have no more channels than this.
_MOST_INPUT_CHANNELS = 4


def matrix_layouts(root: Node) -> dict[Tensor, Fields]:
    """Return the weights that Muon can take, with their layouts. The heads' weights are still among them."""
    layouts = dict(_layouts_below(root))
    # An adapter's factors are ordinary matrices, but they go where the layer that they adapt goes.
    excluded = [node for node in root.walk() if _is_embedding(node) or _is_depthwise(node)]
    for param in (*_parameters_of([*excluded, *input_layers(root)]), *_routers(root, layouts)):
        layouts.pop(param, None)
    return layouts


def input_layers(root: Node) -> Iterator[Node]:
    """Yield the convolutions and the patch embeddings that read the model's input."""
    previous_outputs, is_first = 0, True
    for node in root.walk():
        # Each tower of a multimodal model has an input of its own.
        is_first |= node.is_library_model
        if node.is_layer:
            names = node.name, node.parent.name if node.parent else ""
            may_read_input = any(map(_PATCH_EMBEDDING_NAME.fullmatch, names)) or (
                isinstance(node.module, CONVOLUTIONS) and (is_first or node.inputs <= _MOST_INPUT_CHANNELS)
            )
            if may_read_input and node.inputs != previous_outputs:
                yield node
            is_first = False
        previous_outputs = node.outputs or size_of(node.module, "embedding_dim") or previous_outputs


def _parameters_of(nodes: list[Node]) -> Iterator[Tensor]:
    return (param for node in nodes for param in node.outer.parameters())


def _is_embedding(node: Node) -> bool:
    if isinstance(node.module, nn.Embedding | nn.EmbeddingBag):
        return True
    return not node.children and (size_of(node.module, "num_embeddings") > 0 or node.name.endswith("_table"))


def _is_depthwise(node: Node) -> bool:
    return isinstance(node.module, CONVOLUTIONS) and node.module.groups == node.inputs


def _layouts_below(top: Node) -> Iterator[tuple[Tensor, Fields]]:
    for node in top.walk():
        for name, param in node.weights:
            # A tensor with one long dimension is a vector, such as a layer scale or weight_norm's magnitude.
            is_real_matrix = sum(size > 1 for size in param.shape) > 1 and not param.is_complex()
            if is_real_matrix and (layout := _layout(node, name, param)) is not None:
                yield param, layout
        for adapter in node.adapters:
            yield from _layouts_below(adapter)


def _layout(node: Node, name: str, param: Tensor) -> Fields | None:
    """Return what differs from Muon's default for this shape, or None if the weight is not a linear map."""
    if _TABLE_NAME.search(name):
        return None
    if isinstance(node.module, CONVOLUTIONS) and param.dim() > 2:
        layout: Fields = {"batched": False} if param.dim() == 3 else {}
        if isinstance(node.module, TRANSPOSED_CONVOLUTIONS):
            layout["outputs"] = 1
        return layout if min(param.shape[:2]) > 1 else None
    if param.dim() == 2 and node.is_layer:
        is_square = node.inputs == node.outputs
        is_transposed = (
            size_of(node.module, "nf") if is_square else param.shape == (node.inputs, node.outputs)
        )
        return {"outputs": 1} if is_transposed else {}
    if _TABLE_CLASS.search(node.class_name) or min(param.shape[-2:]) == 1:
        return None
    count = size_of(node.module, *filter(_EXPERT_COUNT_NAME.fullmatch, vars(node.module)))
    if param.dim() == 2:
        is_stack = _is_stacked_by_rows(node, param, count)
        return {"parts": [param.shape[0] // count] * count} if is_stack else {}
    if param.dim() == 3:
        is_named = _is_named_for_experts(node) or _EXPERTS_NAME.search(name)
        router_width = _router_width(node, param.shape[0])
        if is_named or router_width or param.shape[0] == count:
            return {"outputs": 2} if _has_transposed_experts(node, router_width) else {}
        # A projection of attention may be stored as (width, heads, the size of a head).
        if "Attention" in node.class_name and param.shape[0] == param.shape[1] * param.shape[2]:
            return {"batched": False}
    return None


def _is_named_for_experts(node: Node) -> bool:
    return bool(_EXPERTS_NAME.search(node.name) or _EXPERTS_CLASS.search(node.class_name))


def _is_stacked_by_rows(node: Node, param: Tensor, count: int) -> bool:
    """Whether a matrix has a block of rows for each expert, of a size that the module states."""
    rows, sizes = param.shape[0], [size for size in vars(node.module).values() if type(size) is int]
    return 1 < count < rows and rows not in sizes and rows / count in sizes


def _has_transposed_experts(node: Node, router_width: int) -> bool:
    """Whether a module stores its experts as (experts, inputs, outputs)."""
    if isinstance(declared := vars(node.module).get("is_transposed"), bool):
        return declared
    stacks = [(name, *param.shape[1:]) for name, param in node.weights if param.dim() == 3]
    if inputs := size_of(node.module, "in_features", "input_size"):
        return all(rows == inputs != columns for _, rows, columns in stacks)
    # An up projection takes the model's width, as the router does, and a down projection gives it.
    width = router_width or size_of(node.module, "hidden_size", "d_model", "dim", "hidden_dim")
    votes = (
        ((rows == width) - (columns == width)) * (-1 if _DOWN_PROJECTION_NAME.search(name) else 1)
        for name, rows, columns in stacks
    )
    return sum(votes) > 0


def _router_width(experts: Node, count: int) -> int:
    """Return the input width of a router for `count` experts that is inside or beside a module, or 0."""
    # The siblings in a list are no routers, and there may be thousands of them.
    owners = [experts, experts.parent] if experts.parent and not experts.name.isdigit() else [experts]
    for owner in owners:
        weights = [param for name, param in owner.weights if _is_router_name(name)]
        for child in filter(lambda child: _is_router_name(child.name), owner.children):
            weights += [param for node in child.walk() for _, param in node.weights]
        for weight in weights:
            if weight.dim() == 2 and count in weight.shape:
                return weight.numel() // count
    return 0


def _is_router_name(name: str) -> bool:
    return bool(_ROUTER_NAME.fullmatch(name) or _GATE_NAME.fullmatch(name))


def _routers(root: Node, layouts: dict[Tensor, Fields]) -> Iterator[Tensor]:
    """Yield the parameters that choose among experts, and the experts' stacked biases."""

    def expert_counts(node: Node) -> set[int]:
        """Return the sizes of the stacks and lists of experts that a node is or owns."""
        matrices = [x for _, x in node.weights if x in layouts]
        counts = {x.shape[0] for x in matrices if Layout.from_fields(layouts[x]).is_batch(x.shape)}
        is_list = isinstance(node.module, nn.ModuleList | nn.ModuleDict) and _is_named_for_experts(node)
        return counts | {len(node.children)} if is_list else counts

    for node in root.walk():
        counts = expert_counts(node).union(*map(expert_counts, node.children))
        has_experts = counts or any(_is_named_for_experts(x) for x in node.children if not x.is_layer)
        for name, param in node.weights:
            is_named = _ROUTER_NAME.fullmatch(name) or (has_experts and _GATE_NAME.fullmatch(name))
            if param.dim() == 2 and (is_named or min(param.shape) in counts):
                yield param
        for child in node.children:
            is_router = (
                _ROUTER_NAME.fullmatch(child.name)
                or child.class_name.endswith("Router")
                or (has_experts and _GATE_NAME.fullmatch(child.name))
                or (child.outputs in counts and child.outputs < child.inputs)
            )
            if is_router and not any(map(expert_counts, child.walk())):
                yield from child.outer.parameters()
