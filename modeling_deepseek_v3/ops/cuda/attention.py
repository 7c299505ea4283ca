# mypy: allow-untyped-defs
"""Latent attention in its two forms: the operands and tiles of the kernels in `flash`."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...formats.gguf import SplitUpProjection
from .. import reference
from ..operands import KeyMask, Weight
from . import flash
from .decoders import Matrix, locate
from .dequantization import as_plain
from .device import cdiv, gpu_of, launch, packed, padded
from .matrices import can_decode, halves_of, matrix_of
from .products import tile_product

_MOST_SPLITS = 128


class Mask(NamedTuple):
    end: Tensor
    start: Tensor | None
    valid: Tensor | None
    valid_stride: int


class Tiles(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int


class HeadMap(NamedTuple):
    """Rows start:stop of each head's share of a matrix, or their transpose."""

    matrix: Matrix
    start: int
    stop: int
    transposed: bool = False


# The first that fits the card's shared memory is taken.
_PREFILL_TILES = Tiles(128, 64, 8, 3), Tiles(128, 64, 8, 2), Tiles(64, 32, 4, 2), Tiles(16, 16, 4, 2)
_DECODE_TILES = Tiles(64, 32, 8, 3), Tiles(32, 32, 8, 3), Tiles(16, 32, 4, 3), Tiles(16, 16, 4, 3), Tiles(16, 16, 4, 1)


def expanded_attention(query: Tensor, expanded: Tensor, rope_keys: Tensor, mask: KeyMask, scale: float) -> Tensor:
    batch, queries, heads, width = query.shape
    rotary = rope_keys.shape[2]
    plain, value = width - rotary, expanded.shape[3] - width + rotary
    tiles = _fit(_PREFILL_TILES, query, queries, (plain, rotary), (plain, rotary, value), value)
    if tiles is None:
        return reference.expanded_attention(query, expanded, rope_keys, mask, scale)
    query, expanded, rope_keys = packed(query), packed(expanded), packed(rope_keys)
    out = query.new_empty(batch, queries, heads, value)
    launch(
        flash.prefill,
        (cdiv(queries, tiles.rows) * heads * batch,),
        *(query, expanded, rope_keys, out, _mask(mask), float(scale), queries, _key_count(expanded, mask), heads),
        *(x.stride()[:-1] for x in (query, expanded, rope_keys)),
        PLAIN=plain,
        ROTARY=rotary,
        VALUE=value,
        ROWS=tiles.rows,
        KEYS=tiles.keys,
        num_warps=tiles.warps,
        num_stages=tiles.stages,
    )
    return out


def absorbed_attention(
    query: Tensor, latents: Tensor, rope_keys: Tensor, up: Weight, mask: KeyMask, scale: float
) -> Tensor:
    batch, queries, heads, width = query.shape
    rank, rotary = latents.shape[2], rope_keys.shape[2]
    plain = width - rotary
    tiles = _fit(_DECODE_TILES, query, queries * heads, (rank, rotary), (rank, rotary), rank)
    if tiles is None:
        return reference.absorbed_attention(query, latents, rope_keys, as_plain(up, torch.float32), mask, scale)
    query, (to_latent, to_value) = query.contiguous(), _head_maps(up, heads, plain)
    tokens = query.view(-1, heads, width)

    absorbed = _per_head(tokens, *to_latent)
    for a, b, scaling, _ in up.adapters:
        to_key = b.unflatten(0, (heads, -1))[:, :plain]
        absorbed += torch.einsum("thn,hnk->thk", tokens[..., :plain].to(b.dtype), to_key) @ a * scaling
    mixed = _mix_latents(absorbed, query, packed(latents), packed(rope_keys), mask, scale, tiles)
    out = _per_head(mixed, *to_value)
    for a, b, scaling, _ in up.adapters:
        out += torch.einsum("thk,hvk->thv", mixed.to(a.dtype) @ a.T * scaling, b.unflatten(0, (heads, -1))[:, plain:])
    return out.unflatten(0, (batch, queries))


def _head_maps(up: Weight, heads: int, plain: int) -> tuple[HeadMap, HeadMap]:
    """The two halves of `kv_b_proj`: from a query to a latent, and from a latent to a value."""
    per_head, rank = up.shape[0] // heads, up.shape[1]
    if isinstance(up.format, SplitUpProjection):
        keys, values = (_decodable(half) for half in halves_of(up))
        return HeadMap(keys, 0, rank), HeadMap(values, 0, per_head - plain)
    matrix = _decodable(up, plain, per_head)
    return HeadMap(matrix, 0, plain, transposed=True), HeadMap(matrix, plain, per_head)


def _decodable(weight: Weight, *edges: int) -> Matrix:
    """For windows that begin at multiples of these rows."""
    if can_decode([weight]) and all(map((matrix := matrix_of(weight)).can_begin_at, edges)):
        return matrix
    return matrix_of(as_plain(weight, torch.float32))


def _mix_latents(
    absorbed: Tensor, query: Tensor, latents: Tensor, rope_keys: Tensor, mask: KeyMask, scale: float, tiles: Tiles
) -> Tensor:
    batch, queries, heads, width = query.shape
    rows, rank = batch * queries * heads, latents.shape[2]
    programs = batch * cdiv(queries * heads, tiles.rows)
    # As many shares as fill the card once. Two programs of four warps fit on a processor.
    splits = min(max(gpu_of(query).processors * (8 // tiles.warps) // max(programs, 1), 1), _MOST_SPLITS)
    out = torch.empty_like(absorbed)
    parts = out.new_empty(rows, splits, rank, dtype=torch.float32)
    log_weights = parts.new_empty(rows, splits)
    launch(
        flash.decode_split,
        (programs * splits,),
        *(absorbed, query, latents, rope_keys, parts, log_weights, _mask(mask), float(scale)),
        *(queries, _key_count(latents, mask), splits, latents.stride()[:2], rope_keys.stride()[:2]),
        HEADS=heads,
        WIDTH=width,
        RANK=rank,
        ROTARY=rope_keys.shape[2],
        ROWS=tiles.rows,
        KEYS=tiles.keys,
        num_warps=tiles.warps,
        num_stages=tiles.stages,
    )
    shares, columns = (8, 512) if splits <= 8 else (_MOST_SPLITS, 64)
    grid = rows, cdiv(rank, columns)
    launch(flash.merge_splits, grid, parts, log_weights, out, splits, RANK=rank, SPLITS=shares, COLUMNS=columns)
    return out


def _fit(
    choices: tuple[Tiles, ...],
    query: Tensor,
    rows: int,
    query_widths: tuple[int, ...],
    key_widths: tuple[int, ...],
    value_width: int,
) -> Tiles | None:
    """The first tiles that suit the rows and fit the card. Heads several times the published width fit none."""
    itemsize = query.element_size()
    query_bytes, key_bytes = (itemsize * sum(padded(n, 16) for n in widths) for widths in (query_widths, key_widths))
    if itemsize == 4 and key_bytes > 1280:  # three TF32 passes over such heads overflow the registers
        return None
    most_rows = 16 if itemsize == 4 else padded(rows, 16)
    for tiles in choices:
        shared = tiles.rows * (query_bytes + tiles.keys * itemsize) + tiles.stages * tiles.keys * key_bytes
        sums_per_thread = tiles.rows * padded(value_width) // (32 * tiles.warps)
        if tiles.rows <= most_rows and sums_per_thread <= 128 and shared <= gpu_of(query).shared_memory:
            return tiles
    return None


def _mask(mask: KeyMask) -> Mask:
    if mask.valid is None:
        return Mask(mask.end, mask.start, None, 0)
    return Mask(mask.end, mask.start, mask.valid.view(torch.uint8), mask.valid.stride(0))


def _key_count(keys: Tensor, mask: KeyMask) -> int:
    return keys.shape[1] if mask.valid is None else min(keys.shape[1], mask.valid.shape[1])


def _per_head(x: Tensor, matrix: Matrix, start: int, stop: int, transposed: bool) -> Tensor:
    """Each head of x (T, H, ·) through its share of a `HeadMap`."""
    tokens, heads, _ = x.shape
    per_head, width = matrix.outputs // heads, matrix.inputs if transposed else stop - start
    out = x.new_empty(tokens, heads, width)
    rows, outputs, inputs = 16 if tokens <= 16 else 32, 32, 128
    along, across = (inputs, outputs) if transposed else (outputs, inputs)
    launch(
        _multiply_heads,
        (cdiv(tokens, rows), cdiv(width, outputs), heads),
        *(out, x, matrix.transposed() if transposed else matrix, tokens, x.stride()[:2]),
        PER_HEAD=per_head,
        START=start,
        STOP=stop,
        TRANSPOSED=transposed,
        SHARES_SCALE=per_head % along == start % along == 0 and matrix.shares_scale(along, across),
        ROWS=rows,
        OUTPUTS=outputs,
        INPUTS=inputs,
    )
    return out


@triton.jit(do_not_specialize=["token_count"])
def _multiply_heads(
    out, x, matrix, token_count, x_strides,
    PER_HEAD: tl.constexpr, START: tl.constexpr, STOP: tl.constexpr, TRANSPOSED: tl.constexpr,
    SHARES_SCALE: tl.constexpr, ROWS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
):  # fmt: skip
    tokens = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column, head = tl.program_id(1) * OUTPUTS, tl.program_id(2)
    if TRANSPOSED:
        first, width, start, count = 0, matrix.outputs, head * PER_HEAD + START, STOP - START
    else:
        first, width, start, count = head * PER_HEAD + START, STOP - START, 0, matrix.inputs
    present = tokens < token_count
    total = tile_product(
        x + tl.minimum(tokens, token_count - 1) * x_strides[0] + head * x_strides[1], None, 0,
        matrix, locate(matrix, None), first + column, first + width, start, start + count,
        OUTPUTS, INPUTS, False, SHARES_SCALE,
    )  # fmt: skip
    columns = column + tl.arange(0, OUTPUTS)[None, :]
    tl.store(
        out + (tokens[:, None] * tl.num_programs(2) + head) * width + columns,
        total,
        present[:, None] & (columns < width),
    )
