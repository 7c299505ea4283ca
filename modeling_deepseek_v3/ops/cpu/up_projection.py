"""`kv_b_proj` as a matrix for each head's keys, and one for its values."""

from functools import lru_cache

from torch import Tensor

from ...formats.gguf import SplitUpProjection
from ..operands import Weight
from .groups import fanned_groups
from .matrices import Table, adapted, halves, tabulate, windows
from .packing import Rows
from .product import multiply

_windows = lru_cache(maxsize=1024)(windows)


def by_head(up: Weight, heads: int, plain: int) -> tuple[Table | None, Table | None]:
    """Each head's matrix from a query to the latent's space, without adapters, and that from there to its value."""
    (rows, rank), format = up.shape, up.format
    per_head, value = rows // heads, rows // heads - plain
    if not isinstance(format, SplitUpProjection):
        table = tabulate((up,))
        keys = table and _windows(table, range(0, rows, per_head), plain)
        return keys and keys.turned(), table and _windows(table, range(plain, rows, per_head), value)
    keys, values = (tabulate((half,)) for half in halves(up, format))
    if not (keys and values) or (keys.inputs, values.outputs, values.inputs) != (plain, heads * value, rank):
        return None, None
    values = adapted(values, up.adapters, rows) if up.adapters else values
    to_value = values and _windows(values, range(0, heads * value, value), value, range(plain, rows, per_head))
    return _windows(keys, range(0, heads * rank, rank), rank), to_value


def expand_by_halves(x: Tensor, up: Weight) -> Tensor | None:
    """`linear`, or None unless the matrix is bare, and in two halves that the kernels can read."""
    if not isinstance(format := up.format, SplitUpProjection) or up.bias is not None or up.adapters:
        return None
    (outputs, rank), per_head = up.shape, format.tile[0]
    to_latent, to_value = by_head(up, outputs // per_head, format.key_width)
    if to_latent is None or to_value is None or x.shape[-1] != rank:
        return None
    x, out = x.contiguous(), x.new_empty(*x.shape[:-1], outputs)
    rows = Rows(x.data_ptr(), x.dtype, x.numel() // rank, rank * x.itemsize)
    groups = fanned_groups(outputs // per_head, rows.length)
    for table, first in ((to_latent.turned(), 0), (to_value, format.key_width)):
        multiply(rows, table, groups, out.data_ptr() + first * x.itemsize, out_width=per_head)
    return out
