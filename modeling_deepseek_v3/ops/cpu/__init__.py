"""Numba kernels."""

from ..reference import *  # noqa: F403
