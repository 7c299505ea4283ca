"""Rewrite a Llama or Granite checkpoint as DeepSeek-V3 without changing its function.

Every source matrix is copied or reordered, never rescaled, so a BF16 source loses nothing as BF16.
"""

from .command import upcycle

__all__ = ["upcycle"]
