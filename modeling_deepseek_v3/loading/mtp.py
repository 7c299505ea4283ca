"""A model's multi-token prediction layers: dormant until asked for, and saved either way."""

import copy
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .. import ops
from ..checkpoint.tensors import MTP_TABLES, is_projection, layer_of, owner_of
from ..errors import UnsupportedError
from ..formats import is_other_linear
from ..layers.linear import packed_keys
from ..layers.matrix import format_of
from ..layers.mtp import MtpLayer
from ..placement.split import place_layer
from .assigning import assign

# Several threads may make a model's first drafting call together. A lock on the model could not be pickled.
_waking = threading.RLock()


def wake(model: Any) -> list[MtpLayer]:
    with _waking:
        if model.dormant_mtp:
            for layer in [_stored_layer(model, index) for index in _dormant_layers(model)]:
                _append(model, layer)
            model.dormant_mtp = {}
        return _awake_layers(model)


def add(model: Any) -> MtpLayer:
    depth, config = len(model.load_mtp()), copy.deepcopy(model.config)
    config.quantization_config = None  # quantized weights cannot be trained
    # No one device of a split model need have room for the whole layer.
    with torch.device("cpu") if hasattr(model, "hf_device_map") else model.base_model.norm.weight.device:
        layer = MtpLayer(config, config.num_hidden_layers + depth)
    for module in layer.modules():  # so that later changes to the model's config reach them
        vars(module).update({name: model.config for name, value in vars(module).items() if value is config})
    layer.apply(model._initialize_weights).to(model.dtype)
    for name, table in _trunk_tables(model).items():
        own: Any = layer.get_submodule(name)
        own.share(table)
    _append(model, layer)
    model.config.num_nextn_predict_layers = depth + 1
    return layer


def expand_tables(model: Any) -> None:
    """Make every embedding and head plain, each of those that were tied once. They train if the final norm does."""
    modules = [*_trunk_tables(model).values()]
    modules += [layer.get_submodule(name) for layer in _awake_layers(model) for name in MTP_TABLES]
    packed, firsts = [(module, module.weight) for module in modules if packed_keys(module)], dict[Tensor, Any]()
    for module, codes in packed:
        if (first := firsts.setdefault(codes, module)) is module:
            module.expand(model.dtype)
            module.weight.requires_grad_(model.base_model.norm.weight.requires_grad)
        else:
            module.share(first)
    for path in (f"model.layers.{index}.{name}" for index in _dormant_layers(model) for name in MTP_TABLES):
        if (table := model._precision.read(path, model.dormant_mtp, model.dtype)).format.is_packed:
            for key in table.format.keys:
                del model.dormant_mtp[f"{path}.{key}"]
            model.dormant_mtp[f"{path}.weight"] = ops.dequantize(table, model.dtype)


def resize_tables(model: Any, resize_trunk: Callable[[], nn.Embedding]) -> nn.Embedding:
    """The MTP layers' tables follow the model's, and take their new rows from them."""
    tables: list[tuple[Any, str]] = [
        (one.get_submodule(name), name) for one in _awake_layers(model) for name in MTP_TABLES
    ]
    tables = [(own, name) for own, name in tables if not packed_keys(own)]  # which are left only if no size changes
    shares = [own.weight is getattr(_trunk_tables(model).get(name), "weight", None) for own, name in tables]
    embedding = resize_trunk()
    trunks = {name: _trunk_tables(model).get(name, embedding).weight for name in MTP_TABLES}
    for (own, name), is_shared in zip(tables, shares, strict=True):
        trains = own.weight.requires_grad
        own.weight = trunks[name] if is_shared else nn.Parameter(_resized(own.weight, trunks[name]), trains)
        setattr(own, "num_embeddings" if isinstance(own, nn.Embedding) else "out_features", len(own.weight))
    for index in _dormant_layers(model):
        for name, table in trunks.items():
            if (key := f"model.layers.{index}.{name}.weight") in model.dormant_mtp:
                model.dormant_mtp[key] = _resized(model.dormant_mtp[key], table)
    return embedding


def dormant_as_held(model: Any) -> dict[str, Tensor]:
    """The dormant tensors, quantized or dequantized as the model's own were."""
    stored, precision = model.dormant_mtp, model._precision
    held = dict(stored)
    for module in set(map(owner_of, stored)):
        is_linear = is_projection(module) or (precision.stated.packs_any_linear and is_other_linear(module))
        if is_linear and (format := precision.stored_format(module, stored)) != precision.held_format(module, format):
            for key in format.keys:
                del held[f"{module}.{key}"]
            weight = precision.read(module, stored, model.dtype)
            held |= {f"{module}.{key}": part for key, part in zip(weight.format.keys, weight.parts, strict=True)}
    return held


def _stored_layer(model: Any, index: int) -> MtpLayer:
    """Still mapped. It shares each table that equals the model's."""
    tensors = model.dormant_mtp
    if model.config.scheme is None and any(x.itemsize == 1 or not x.is_floating_point() for x in tensors.values()):
        raise UnsupportedError("The MTP layer is quantized by another library's method, and cannot be run")
    with torch.device("meta"):
        layer = MtpLayer(model.config, index).to(model.dtype)
    assign(layer, f"model.layers.{index}", tensors, model._precision)
    for name, table in _trunk_tables(model).items():
        own: Any = layer.get_submodule(name)
        whole = table.weight.full_tensor() if hasattr(table.weight, "full_tensor") else table.weight
        # Of a table in several parts, equal codes may have other scales.
        is_comparable = own.format == format_of(table) and len(own.format.keys) == 1
        if is_comparable and torch.equal(own.weight, whole.cpu()):
            own.share(table)
    return layer


def _append(model: Any, layer: MtpLayer) -> None:
    base = model.base_model
    if model._sharding:
        model._sharding.distribute_mtp(layer, is_new=not model.dormant_mtp)
    elif not model._split:
        layer.to(base.norm.weight.device)
    # A new list, because another thread may be walking the old one.
    base.layers._modules = base.layers._modules | {str(len(base.layers)): layer.train(model.training)}
    if model._split:
        place_layer(model, len(base.layers) - 1)


def _awake_layers(model: Any) -> list[MtpLayer]:
    return list(model.base_model.layers)[model.config.num_hidden_layers :]


def _dormant_layers(model: Any) -> list[int]:
    return sorted({layer_of(name) or 0 for name in model.dormant_mtp})


def _trunk_tables(model: Any) -> dict[str, Any]:
    modules = zip(MTP_TABLES, (model.get_input_embeddings(), model.get_output_embeddings()), strict=True)
    return {name: module for name, module in modules if module is not None}


@torch.no_grad()
def _resized(own: Tensor, trunks: Tensor) -> Tensor:
    return own if len(own) == len(trunks) else torch.cat([own[: len(trunks)], trunks[len(own) :].to(own)])
