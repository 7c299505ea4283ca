"""A model's multi-token prediction layers: dormant until asked for, and saved either way."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..configuration import DeepseekV3Config
from ..errors import UnsupportedError
from ..layers.mtp import MtpLayer
from .loading import Precision, assign
from .tensors import SCALE_SUFFIX, layer_of

# An MTP layer's own copies of the embedding and the head.
TABLES = ("embed_tokens", "shared_head.head")


class MtpMixin(PreTrainedModel):
    config: DeepseekV3Config

    def __init__(self, config: DeepseekV3Config) -> None:
        super().__init__(config)
        self.precision = Precision()
        # Stored MTP layers wait here, outside the module tree, so that nothing moves, adapts or trains them unasked.
        self.dormant_mtp: dict[str, Tensor] = {}

    def load_mtp(self) -> list[MtpLayer]:
        """The MTP layers. On the first call the stored ones join `layers`, after the last decoder layer."""
        if self.dormant_mtp:
            for layer in [self._stored_mtp(index) for index in self._dormant_layers()]:
                self._append_mtp(layer)
            self.dormant_mtp = {}
        return list(self.base_model.layers)[self.config.num_hidden_layers :]

    def add_mtp(self) -> MtpLayer:
        """Append a new, randomly initialized MTP layer that shares the model's embedding and head."""
        depth = len(self.load_mtp())
        plain_config = copy.deepcopy(self.config)
        plain_config.quantization_config = None  # quantized weights cannot be trained
        # No one device of a split model need have room for the whole layer.
        with torch.device("cpu") if hasattr(self, "hf_device_map") else self.base_model.norm.weight.device:
            layer = MtpLayer(plain_config, self.config.num_hidden_layers + depth)
        layer.apply(self._initialize_weights).to(self.dtype)
        for name, table in self._trunk_tables().items():
            layer.get_submodule(name).weight = table
        self._append_mtp(layer)
        self.config.num_nextn_predict_layers = depth + 1
        return layer

    def resize_token_embeddings(self, *args: Any, **kwargs: Any) -> nn.Embedding:
        """Resizes the tables of the MTP layers too. Their new rows are the model's."""
        before = self._trunk_tables()
        sharing = {(id(own), name) for own, name in self._own_tables() if own.weight is before.get(name)}
        embedding = super().resize_token_embeddings(*args, **kwargs)
        after = dict.fromkeys(TABLES, embedding.weight) | self._trunk_tables()
        for own, name in self._own_tables():
            if (id(own), name) in sharing:
                own.weight = after[name]
            else:
                own.weight = nn.Parameter(_resized(own.weight, after[name]), own.weight.requires_grad)
            setattr(own, "num_embeddings" if isinstance(own, nn.Embedding) else "out_features", len(own.weight))
        for index in self._dormant_layers():
            for name, table in after.items():
                key = f"model.layers.{index}.{name}.weight"
                self.dormant_mtp[key] = _resized(self.dormant_mtp[key], table)
        return embedding

    def _stored_mtp(self, index: int) -> MtpLayer:
        """The layer, still mapped. It shares each table that equals the model's."""
        is_foreign = self.config.quantization and not self.config.fp8
        if is_foreign and any(
            tensor.itemsize == 1 or not tensor.is_floating_point() for tensor in self.dormant_mtp.values()
        ):
            raise UnsupportedError("The MTP layer is quantized by another method than FP8, and cannot be run")
        with torch.device("meta"):
            layer = MtpLayer(self.config, index).to(self.dtype)
        assign(layer, f"model.layers.{index}", self.dormant_mtp, self.precision)
        for name, table in self._trunk_tables().items():
            own: Any = layer.get_submodule(name)
            if self._holds_same(own.weight, table):
                own.weight = table
        return layer

    def _holds_same(self, stored: Tensor, trunks: Tensor) -> bool:
        return torch.equal(stored, trunks.cpu())

    def _append_mtp(self, layer: MtpLayer) -> None:
        self.base_model.layers.append(layer.train(self.training))
        self._place_mtp(layer, len(self.base_model.layers) - 1)

    def _place_mtp(self, layer: MtpLayer, index: int) -> None:
        layer.to(self.base_model.norm.weight.device)

    def _dormant_as_held(self) -> dict[str, Tensor]:
        """The dormant tensors, quantized or dequantized as the model's own were."""
        held = {}
        for name, stored in self.dormant_mtp.items():
            if not name.endswith(SCALE_SUFFIX):
                stored_scale = self.dormant_mtp.get(name + SCALE_SUFFIX)
                held[name], scale = self.precision.convert(name, stored, stored_scale, self.dtype)
                if scale is not None:
                    held[name + SCALE_SUFFIX] = scale
        return held

    def _dormant_layers(self) -> list[int]:
        return sorted({layer_of(name) or 0 for name in self.dormant_mtp})

    def _trunk_tables(self) -> dict[str, Any]:
        modules = zip(TABLES, (self.get_input_embeddings(), self.get_output_embeddings()), strict=True)
        return {name: module.weight for name, module in modules if module is not None}

    def _own_tables(self) -> list[tuple[Any, str]]:
        layers = self.base_model.layers[self.config.num_hidden_layers :]
        return [(layer.get_submodule(name), name) for layer in layers for name in TABLES]


@torch.no_grad()
def _resized(own: Tensor, trunks: Tensor) -> Tensor:
    return own if len(own) == len(trunks) else torch.cat([own[: len(trunks)], trunks[len(own) :].to(own)])
