"""Triton kernels for NVIDIA GPUs, behind the functions of `reference`. None of them waits for the device."""

from ..reference import add, quantize
from .attention import absorbed_attention, expanded_attention
from .dequantization import dequantize
from .gradients import grouped_linear, grouped_outer, input_gradient
from .matrices import can_capture
from .norm import add_rms_norm, rms_norm
from .projections import linear, swiglu
from .rope import rope_and_store
from .routed import experts
from .routing import route

__all__ = [
    "absorbed_attention",
    "add",
    "add_rms_norm",
    "can_capture",
    "dequantize",
    "expanded_attention",
    "experts",
    "grouped_linear",
    "grouped_outer",
    "input_gradient",
    "linear",
    "quantize",
    "rms_norm",
    "rope_and_store",
    "route",
    "swiglu",
]
