"""The search for a model's output heads."""

import re
from collections.abc import Iterator

from torch import nn

from adamite.tools.muon_groups.tree import Node, size_of
from adamite.tools.muon_groups.weights import input_layers

_HEAD_NAME = re.compile(r"(.*_)?heads?|classifier|score|qa_outputs")
# Such a name is a reason to keep a module from Muon, but it does not show that the main head has been found.
_FURTHER_HEAD_NAME = re.compile(r"(?!pre_)(.*_)?(heads?|classifiers?)(_.*|\d+)?")
# These names mean an output head only on a module's last layer.
_LAST_LAYER_NAMES = "fc", "output"
_ATTENTION = re.compile(r"attn|attention|Attention$")
# A module with more layers than this is a network of its own, such as a decoder, and only ends in a head.
_MOST_HEAD_LAYERS = 4


def find_heads(root: Node) -> list[nn.Module]:
    """Return the output heads of a model, or raise ValueError if the model does not show them."""
    nodes = [*root.walk()]
    main, tied = _main_heads(root), _tied_heads(nodes)
    # Image restorers call their first convolution `head`, and their last `tail`.
    layers = {node for head in main or [] for node in head.walk() if node.is_layer}
    if layers and len(layers) < root.layer_count and layers <= {*input_layers(root)}:
        main = None
    if main is None and not tied:
        raise ValueError(
            f"muon_groups() cannot tell the output head of this {root.class_name}: name it, as in "
            "head='decoder', or pass head=[] if it has none"
        )
    # A model inside this one may give an output too.
    declared = {module for node in nodes for module in _declared_heads(node) or []}
    heads = {*(main or []), *tied, *(node for node in nodes if {node.module, node.outer} & declared)}
    for node in nodes:
        if added := _added_to_base_model(node):
            heads.update(
                head for child in node.children if child.outer in added for head in _last_layers(child)
            )
    # Inside a block or an attention layer, `heads` are those of attention.
    candidates = [
        *root.walk(lambda node: node is root or not (_is_repeated_block(node) or _is_attention(node)))
    ]
    heads.update(head for node in candidates if _has_head_name(node) for head in _output_layers(node))
    heads.update([*_dead_ends(root, candidates, heads)])
    return [*declared, *(node.outer for node in heads)]


def _main_heads(node: Node) -> list[Node] | None:
    """Find a module's heads by its children's names or their order, or return None if nothing shows them.

    The list may be empty for a module that declares its heads, or that it has none.
    """
    if node.is_layer:
        return [node]
    named = [child for child in node.children if _HEAD_NAME.fullmatch(child.name)]
    if named or _declared_heads(node) is not None or _added_to_base_model(node):
        return [head for child in named if _has_head_name(child) for head in _output_layers(child)]
    if not node.children:
        return None
    *others, last = node.children
    follows_a_backbone = others and _declared_heads(others[-1]) == []
    if last.name in _LAST_LAYER_NAMES or follows_a_backbone:
        return _output_layers(last)
    is_wrapper = not others and not node.weights
    return _main_heads(last) if is_wrapper or isinstance(node.module, nn.Sequential) else None


def _has_head_name(node: Node) -> bool:
    # In timm, `conv_head` is the last hidden layer before the declared classifier.
    if _is_attention(node) or (node.name == "conv_head" and node.parent and node.parent.is_library_model):
        return False
    return bool(_HEAD_NAME.fullmatch(node.name) or _FURTHER_HEAD_NAME.fullmatch(node.name))


def _output_layers(node: Node) -> list[Node]:
    """Return the heads of a module that is known to give an output."""
    return _main_heads(node) or _last_layers(node)


def _last_layers(node: Node) -> list[Node]:
    """Return a small module as a whole, or the end of a larger one. A transformer's block has no head."""
    if _is_repeated_block(node) and any(map(_is_attention, node.walk())):
        return []
    is_small = node.layer_count <= _MOST_HEAD_LAYERS
    if is_small and not any(_is_repeated_block(below) or _is_attention(below) for below in node.walk()):
        return [node]
    if not node.children:
        return [node]
    is_list = isinstance(node.module, nn.ModuleList | nn.ModuleDict)
    is_list_of_heads = is_list and len({child.class_name for child in node.children}) == 1
    ends = node.children if is_list_of_heads else node.children[-1:]
    return [head for child in ends for head in _last_layers(child)]


def _is_repeated_block(node: Node) -> bool:
    is_block = node.layer_count > _MOST_HEAD_LAYERS or (node.layer_count > 1 and node.has_norm)
    return is_block and node.name.isdigit() and not node.is_library_model


def _is_attention(node: Node) -> bool:
    return bool(_ATTENTION.search(f"{node.name} {node.class_name}"))


def _declared_heads(node: Node) -> list[nn.Module] | None:
    """Return the heads that a model of Transformers or timm declares, or None if it says nothing.

    The list is empty for a backbone of timm, whose classifier is an `Identity`.
    """
    heads: list[nn.Module] = []
    for name in ("get_output_embeddings", "get_classifier"):
        try:
            found = getattr(node.module, name)()
        except AttributeError:  # The method is missing, or it looks into a head that has been removed.
            continue
        heads += [
            x for x in (found if isinstance(found, tuple | list) else [found]) if isinstance(x, nn.Module)
        ]
    return [head for head in heads if [*head.parameters()]] if heads else None


def _added_to_base_model(node: Node) -> set[nn.Module]:
    """Return the modules that a model of Transformers adds to its base model for a task."""
    if not hasattr(type(node.module), "base_model_prefix") or node.module.base_model is node.module:
        return set()
    return {
        child
        for child in node.module.children()
        if child is not node.module.base_model and [*child.parameters()]
    }


def _tied_heads(nodes: list[Node]) -> list[Node]:
    """Return the layers whose weight is tied to an embedding."""
    tables = {param for node in nodes if size_of(node.module, "num_embeddings") for _, param in node.weights}
    return [node for node in nodes if node.is_layer and any(param in tables for _, param in node.weights)]


def _dead_ends(root: Node, candidates: list[Node], heads: set[Node]) -> Iterator[Node]:
    """Yield the further heads that only their sizes reveal: no layer takes as many features as they give.

    The output of a hidden layer may be cut or flattened before it is read, so one more sign is needed.
    """
    nodes, first_layers = [*root.walk()], {*input_layers(root)}
    taken = {node.inputs or size_of(node.module, "input_size") for node in nodes if node not in first_layers}
    class_counts = {node.outputs for node in heads} | {
        size_of(node.module, "num_embeddings") for node in nodes
    }
    # Models of Transformers keep their hidden layers in blocks, and some keep heads in their base model.
    is_transformers = any(hasattr(type(node.module), "base_model_prefix") for node in nodes)
    parents_of_heads = set()
    for node in candidates:
        if node in heads:
            parents_of_heads.add(node.parent)
        elif node.is_layer and node.outputs not in taken and node.parent:
            is_last, narrows = node is node.parent.children[-1], node.outputs < node.inputs
            follows_a_head = node.parent in parents_of_heads
            if (
                (node.outputs in class_counts and (is_last or follows_a_head))
                or (narrows and follows_a_head)
                or (is_transformers and (is_last or narrows or node.outputs in class_counts))
            ):
                yield node
