"""A model as a tree of the modules that have weights, in which wrappers and parametrizations do not show."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from torch import Tensor, nn

from adamite._torch import WRAPPED_MODULE_NAMES

TRANSPOSED_CONVOLUTIONS = nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d
CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d, *TRANSPOSED_CONVOLUTIONS
# Under these names PEFT's adapters and torch's wrappers keep the module that they wrap.
_ADAPTED_NAMES = "base_layer", "original_module", "token_adapter"
WRAPPED_NAMES = *_ADAPTED_NAMES, *WRAPPED_MODULE_NAMES


@dataclass(eq=False, repr=False)
class Node:
    """A module, together with the wrappers that stand in its place.

    Attributes:
        outer: The outermost wrapper, or the module itself. Its parameters include those of the adapters.
        weights: The module's own parameters of two or more dimensions, with their names.
        adapters: The wrappers' other children, such as LoRA's factors. `walk` does not visit them.
        inputs: The number of features that a layer takes. A layer is a linear layer or a convolution.
        outputs: The number of features that a layer gives.
        layer_count: The number of layers in the subtree.
        has_norm: Whether there is a normalization in the subtree.
    """

    name: str
    module: nn.Module
    outer: nn.Module
    parent: "Node | None"
    weights: list[tuple[str, Tensor]] = field(default_factory=list)
    children: "list[Node]" = field(default_factory=list)
    adapters: "list[Node]" = field(default_factory=list)
    inputs: int = 0
    outputs: int = 0
    layer_count: int = 0
    has_norm: bool = False

    @property
    def class_name(self) -> str:
        return type(self.module).__name__

    @property
    def is_layer(self) -> bool:
        return self.inputs > 0 and self.outputs > 0

    @property
    def is_library_model(self) -> bool:
        """Whether the module is a whole model of Transformers or timm."""
        return any(hasattr(type(self.module), name) for name in ("base_model_prefix", "get_classifier"))

    def walk(self, enter: "Callable[[Node], bool]" = lambda node: True) -> "Iterator[Node]":
        """Yield this node and those below it in order, but nothing below a node that `enter` rejects."""
        pending = [self]
        while pending:
            yield (node := pending.pop())
            if enter(node):
                pending += reversed(node.children)


def size_of(module: nn.Module, *names: str) -> int:
    """Return the first of these attributes that is an int, or 0. Forwarded attributes do not count."""
    attributes = vars(module)
    return next((attributes[name] for name in names if type(attributes.get(name)) is int), 0)


def module_tree(model: nn.Module) -> Node:
    """Build the tree. A module that is registered in several places has a node in only one of them."""
    seen = {model}

    def build(name: str, outer: nn.Module, parent: Node | None) -> Node:
        module, adapters = _unwrapped(outer)
        node = Node(name, module, outer, parent)
        node.has_norm = "Norm" in node.class_name
        params = [*module.named_parameters(recurse=False)]
        children = [(child_name, child) for child_name, child in module.named_children() if child not in seen]
        seen.update(child for _, child in children)
        for child_name, child in children:
            if child_name == "parametrizations":
                params += [(path.partition(".")[0], param) for path, param in child.named_parameters()]
            elif isinstance(child, nn.ParameterDict | nn.ParameterList):
                params += child.named_parameters(child_name)
            else:
                below = build(child_name, child, node)
                node.has_norm |= below.has_norm
                if below.weights or below.children or below.is_layer:
                    node.children.append(below)
        node.weights = [(param_name, param) for param_name, param in params if param.dim() > 1]
        node.adapters = [build(*adapter, parent) for adapter in adapters]
        # A quantized layer may keep its weight in buffers. GPT-2's Conv1D calls its sizes `nx` and `nf`.
        is_leaf = not node.children and bool(node.weights or [*module.buffers(recurse=False)])
        if is_leaf or isinstance(module, (nn.Linear, *CONVOLUTIONS)):
            node.inputs = size_of(module, "in_features", "in_channels", "nx")
            node.outputs = size_of(module, "out_features", "out_channels", "nf")
        node.layer_count = node.is_layer + sum(child.layer_count for child in node.children)
        return node

    return build("", model, None)


def _unwrapped(module: nn.Module) -> tuple[nn.Module, list[tuple[str, nn.Module]]]:
    """Return the module inside any wrappers, and the wrappers' other children with their names."""
    adapters: list[tuple[str, nn.Module]] = []
    while True:
        children = dict(module.named_children())
        # An ordinary model may call one of its layers `base_layer` too.
        names = WRAPPED_NAMES if hasattr(type(module), "adapter_layer_names") else WRAPPED_MODULE_NAMES
        if (name := next((name for name in names if name in children), None)) is None:
            return module, adapters
        module = children.pop(name)
        adapters += children.items()
