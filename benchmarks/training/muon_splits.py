"""How `muon_groups` divides the architectures of Transformers and timm.

Each model is built on the meta device, so nothing is downloaded: every class that one of Transformers' auto
classes offers, with its default configuration, and the first model of each family of timm. A model that asks
for `head` is split again with `head=[]`, so that its body is judged too.

Muon's share is of the weights outside the embeddings and the declared head. A split is suspicious if the
model's configuration contradicts it. That is only a hint, since two sizes can be equal by chance.
"""

import argparse
import os
import re
import statistics
import sys
import warnings
from collections import Counter
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from unittest import mock

import torch
from torch import nn
from tqdm import tqdm

import adamite
from benchmarks.common.timing import table

# The attributes of a configuration or of a timm model that no hidden weight should have as a size.
COUNTS = re.compile(r"(\w+_)?vocab_size|num_labels|num_classes|(moe_)?n(um)?_(local_|routed_)?experts")
OUTCOMES = "split", "asks for head", "raises", "not built"
# A tensor of AdamW's is large if it has this share of the weights.
LARGE = 0.02


def import_timm():
    """Import timm, with a stand-in for torchvision if that is missing. Building a model does not use it."""
    if find_spec("torchvision"):
        return import_module("timm")
    parts = "", ".ops", ".ops.misc", ".transforms", ".transforms.functional", ".datasets"
    stand_ins = {f"torchvision{part}": mock.MagicMock() for part in parts}
    sys.modules.update(stand_ins)
    try:
        return import_module("timm")
    finally:
        for name in stand_ins:
            del sys.modules[name]


def transformers_models():
    os.environ["HF_HUB_OFFLINE"] = "1"
    import transformers
    from transformers.models.auto import modeling_auto

    def build(name):
        kind = getattr(transformers, name)
        return kind(kind.config_class())

    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    mappings = [x for name, x in vars(modeling_auto).items() if re.fullmatch(r"MODEL_\w*MAPPING_NAMES", name)]
    entries = [entry for mapping in mappings for entry in mapping.values()]
    names = {name for entry in entries for name in ([entry] if isinstance(entry, str) else entry)}
    return {name: partial(build, name) for name in sorted(names)}


def timm_models():
    timm = import_timm()
    names = [name for family in timm.list_modules() for name in timm.list_models(module=family)[:1]]
    return {name: partial(timm.create_model, name) for name in sorted({*names, "resnet50"})}


def stated_counts(model):
    """The numbers of words, classes and experts that a model states, by name."""
    configs = {id(config): config for x in model.modules() if (config := getattr(x, "config", None))}
    owners = [x for x in (model, *configs.values()) if hasattr(x, "__dict__")]
    counts = {
        size: name
        for x in owners
        for name, size in vars(x).items()
        if COUNTS.fullmatch(name) and type(size) is int
    }
    labels = getattr(getattr(model, "config", None), "num_labels", None)
    return counts | {labels: "num_labels"}


def weights_outside_tables(model):
    """The parameters of two or more dimensions that are in no embedding and in no declared head."""
    tables = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    tables += [getattr(model, name, lambda: None)() for name in ("get_output_embeddings", "get_classifier")]
    in_tables = {x for module in tables if isinstance(module, nn.Module) for x in module.parameters()}
    return {name: x for name, x in model.named_parameters() if x.dim() > 1 and x not in in_tables}


def judge(model, muon, has_head):
    """Muon's share of the weights, and the suspicious parameters."""
    weights, hidden = weights_outside_tables(model), dict(zip(muon["param_names"], muon["params"]))
    total = sum(x.numel() for x in weights.values())
    counts = stated_counts(model)
    # A count that is also some layer's width proves nothing.
    widths = {x.shape[1] for x in weights.values() if x.dim() == 4}
    widths |= {x.shape[-1] for x in weights.values()}
    doubts = {}
    for name, param in (weights | hidden).items():
        size, is_kernel = param.shape[0], param.dim() > 3
        if name not in hidden:
            doubt = "is large, but AdamW's" if param.numel() > LARGE * total else None
        elif param.dim() != 3 and size in counts and size not in widths:
            doubt = (
                f"has {counts[size]} outputs, but is Muon's" if has_head or "expert" in counts[size] else None
            )
        else:
            doubt = (
                "has 1 or 3 input channels, but is Muon's" if is_kernel and param.shape[1] in (1, 3) else None
            )
        if doubt:
            doubts.setdefault(re.sub(r"\d+", "N", name), f"{name} {list(param.shape)} {doubt}")
    return sum(x.numel() for name, x in weights.items() if name in hidden) / total, [*doubts.values()]


def examine(build):
    """The outcome for one model, Muon's share or None, and remarks."""
    try:
        with torch.device("meta"):
            model = build()
    except Exception:  # The defaults of a configuration may be incomplete, or need another package.
        return "not built", None, []
    outcome = "split"
    try:
        try:
            muon, _ = adamite.muon_groups(model)
        except ValueError as error:
            if "cannot tell the output head" not in str(error):
                raise
            outcome, (muon, _) = "asks for head", adamite.muon_groups(model, head=[])
    except Exception as error:
        return "raises", None, [repr(error)]
    return outcome, *judge(model, muon, has_head=outcome == "split")


def main():
    libraries = {"transformers": transformers_models, "timm": timm_models}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--libraries", nargs="+", choices=libraries, default=list(libraries))
    parser.add_argument("--only", default="", help="a regular expression for the models' names")
    parser.add_argument(
        "--suspicious", action="store_true", help="list the suspicious parameters and the errors"
    )
    parser.add_argument("--lowest", type=int, default=5, help="how many of the lowest shares to list")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    rows = []
    for library in args.libraries:
        builders = {name: x for name, x in libraries[library]().items() if re.search(args.only, name)}
        results = {name: examine(build) for name, build in tqdm(builders.items(), library, disable=None)}
        if args.suspicious:
            for name, (_, _, remarks) in results.items():
                print(*(f"{name}: {remark}\n" for remark in remarks), sep="", end="")
        shares = sorted((share, name) for name, (outcome, share, _) in results.items() if outcome == "split")
        print(
            f"Lowest shares in {library}:",
            *(f"{name} {x:.1%}" for x, name in shares[: args.lowest]),
            sep="\n  ",
        )
        outcomes = Counter(outcome for outcome, _, _ in results.values())
        median = f"{statistics.median(share for share, _ in shares):.2%}" if shares else ""
        label = f"{library} {sys.modules[library].__version__}"
        rows.append([label, *(outcomes[outcome] for outcome in OUTCOMES), median])
    print("\n" + table(["library", *OUTCOMES, "median share"], rows))


if __name__ == "__main__":
    main()
