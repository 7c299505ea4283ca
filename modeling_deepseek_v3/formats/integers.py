"""compressed-tensors' integers, packed into words along each row, with a scale for each group of columns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..errors import require
from .base import FLOAT_DTYPES, Part, Shape
from .coding import Bits, Coded, Coding, Number

if TYPE_CHECKING:
    from torch import Tensor

GROUP_SIZES = (32, 64, 128)  # of `Int4Config`
# A scale may leave its group's extreme values this many steps beyond the last code, to give the others finer steps.
_OVERSHOOTS = (0.0, 0.3, 0.6, 1.0)


@dataclass(frozen=True)
class PackedIntegers(Coded):
    bits: int = 4
    group: int = 32  # 0 for one scale a row
    has_zeros: bool = False
    is_reordered: bool = False  # `weight_g_idx` names each column's group
    unused: tuple[Part, ...] = ()  # kept only to be saved again

    def __str__(self) -> str:
        scales = f"in groups of {self.group}" if self.group else "by row"
        return f"INT{self.bits} {scales}" + " with zero points" * self.has_zeros

    @property
    def tile(self) -> tuple[int, int]:
        return 32 // self.bits if self.has_zeros else 1, self.group or 32 // self.bits

    def fits(self, shape: Shape) -> bool:
        return shape[1] % self.tile[1] == 0

    def parts(self, shape: Shape, dtype: str = "bfloat16") -> tuple[Part, ...]:
        (rows, columns), per_word = shape, 32 // self.bits
        groups = columns // self.group if self.group else 1
        parts = [
            Part("weight_packed", (rows, columns // per_word), "int32"),
            Part("weight_scale", (rows, groups), dtype, FLOAT_DTYPES),
        ]
        if self.has_zeros:
            parts.append(Part("weight_zero_point", (-(-rows // per_word), groups), "int32"))
        if self.is_reordered:
            parts.append(Part("weight_g_idx", (columns,), "int32", ("int64",), choices=groups))
        return *parts, Part("weight_shape", (2,), "int64", ("int32",), is_whole=True), *self.unused

    def shape_of(self, first_part: Shape) -> Shape:
        return first_part[0], first_part[1] * (32 // self.bits)

    @property
    def coding(self) -> Coding:
        fields = (Bits(self.bits),)
        return Coding(
            Number("unsigned", fields, bias=0 if self.has_zeros else 2 ** (self.bits - 1)),
            (Number("stored", part=1, every=self.group),),
            zero=Number("down_rows", fields, part=2, every=self.group) if self.has_zeros else None,
            groups=self.keys.index("weight_g_idx") if self.is_reordered else None,
        )

    def quantize(self, matrix: "Tensor") -> tuple["Tensor", ...]:
        """Of a few BF16 scales for each group, the one with the least squared error."""
        import torch

        if self != PackedIntegers(4, self.group):
            return super().quantize(matrix)
        groups = matrix.float().unflatten(1, (-1, self.group or matrix.shape[1]))
        least, most = groups.aminmax(dim=-1, keepdim=True)

        def codes_for(scale: "Tensor") -> "Tensor":
            return (groups / scale).round_().clamp_(-8, 7)

        tiny = torch.finfo(torch.bfloat16).tiny
        scales = [torch.maximum(most / (7 + by), least / -(8 + by)).clamp_min(tiny).bfloat16() for by in _OVERSHOOTS]
        errors = [codes_for(scale).mul_(scale).sub_(groups).norm(dim=-1, keepdim=True) for scale in scales]
        scale = torch.stack(scales).gather(0, torch.stack(errors).argmin(0, keepdim=True))[0]
        codes = codes_for(scale).add_(8).flatten(1).byte()
        packed = (codes[:, ::2] | codes[:, 1::2] << 4).contiguous().view(torch.int32)
        return packed, scale[..., 0], torch.tensor(matrix.shape, device=matrix.device)

    def to_entry(self, plain: Sequence[str] = ()) -> dict[str, Any] | None:
        if self != PackedIntegers(self.bits, self.group) or not self.group:
            return super().to_entry(plain)
        weights = {"num_bits": self.bits, "type": "int", "symmetric": True, "strategy": "group", "dynamic": False}
        group = {"targets": ["Linear"], "weights": weights | {"group_size": self.group}, "input_activations": None}
        return {
            "quant_method": "compressed-tensors",
            "format": "pack-quantized",
            "quantization_status": "compressed",
            "config_groups": {"group_0": group},
            "ignore": ["lm_head", r"re:.*mlp\.gate$", r"re:.*\.(eh_proj|shared_head\.head)$", *plain],
        }


@dataclass(frozen=True)
class Int4Config:
    """A `quantization_config` for routed experts as INT4 and the rest plain, as Kimi-K2-Thinking is published."""

    group_size: int = 32

    def to_dict(self) -> dict[str, Any] | None:
        require(self.group_size in GROUP_SIZES, "group_size", self.group_size, "32, 64 or 128")
        return PackedIntegers(4, self.group_size).to_entry([r"re:(?!.*\.experts\.\d)"])
