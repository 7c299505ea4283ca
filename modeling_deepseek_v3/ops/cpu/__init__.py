"""Kernels for AVX-512, AVX2 and NEON, compiled by Numba on first use and cached."""

from .attention import absorbed_attention, expanded_attention
from .fp8 import quantize
from .gradients import grouped_linear, grouped_outer
from .norm import add, add_rms_norm, rms_norm
from .projections import experts, input_gradient, linear, swiglu
from .rope import rope_and_store
from .routing import route
from .target import IS_SUPPORTED
from .values import dequantize

DIFFERENTIATES_ATTENTION = True

__all__ = [
    "IS_SUPPORTED",
    "absorbed_attention",
    "add",
    "add_rms_norm",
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
