# mypy: allow-untyped-defs
"""The two attention kernels, which share one online softmax over tiles of keys.

Every query and key has a plain part and a rotary part. They are multiplied apart, so the rotary key is never copied
for each head, and neither width is padded to suit the other.
"""

import triton
import triton.language as tl

from .products import dot

_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _load_rows(rows, present, WIDTH: tl.constexpr):
    columns = tl.arange(0, max(16, triton.next_power_of_2(WIDTH)))[None, :]
    return tl.load(rows[:, None] + columns, present[:, None] & (columns < WIDTH), 0.0)


@triton.jit
def _store_rows(rows, values, present, WIDTH: tl.constexpr):
    columns = tl.arange(0, values.shape[1])[None, :]
    tl.store(rows[:, None] + columns, values, present[:, None] & (columns < WIDTH))


@triton.jit
def _ranges(mask, sequence, queries, present, query_count, key_count):
    """The keys that each query sees, and the span that covers them all."""
    end = tl.minimum(tl.load(mask.end + sequence * query_count + queries, present, 0), key_count).to(tl.int32)
    start = tl.zeros_like(end)
    if mask.start is not None:
        start = tl.load(mask.start + sequence * query_count + queries, present, key_count).to(tl.int32)
    return start, end, tl.min(start, 0), tl.max(end, 0)


@triton.jit
def _attend(
    total, peak, weight, plain, rotary, keys, key_stride, rope_keys, rope_stride, valid, start, end, first, last, scale,
    PLAIN: tl.constexpr, ROTARY: tl.constexpr, VALUE: tl.constexpr, KEYS: tl.constexpr, MASKED: tl.constexpr,
):  # fmt: skip
    """Add keys first:last to the running sums. A value follows its key, or with no VALUE width, is the key itself."""
    scale *= _LOG2_E
    seen_from, seen_to = tl.max(start, 0), tl.minimum(tl.min(end, 0), last)
    for tile in range(first, last, KEYS):
        positions = tile + tl.arange(0, KEYS)
        exists, rows = positions < last, positions.to(tl.int64)
        scores = tl.zeros((plain.shape[0], KEYS), tl.float32)
        if PLAIN > 0:
            values = _load_rows(keys + rows * key_stride, exists, PLAIN).to(plain.dtype)
            scores = dot(plain, tl.trans(values), scores)
        turned = _load_rows(rope_keys + rows * rope_stride, exists, ROTARY).to(plain.dtype)
        # Triton splits a product that feeds another by rows alone, so that both warp groups would compute all the
        # scores of 64 rows. Summing the two parts apart, and the branch at run time below, hide that chain.
        if VALUE is None:
            scores = scores * scale + dot(rotary, tl.trans(turned), tl.zeros_like(scores)) * scale
        else:
            scores = dot(rotary, tl.trans(turned), scores) * scale
        if MASKED and (tile < seen_from or tile + KEYS > seen_to):
            seen = (positions[None, :] >= start[:, None]) & (positions[None, :] < tl.minimum(end, last)[:, None])
            scores = tl.where(seen, scores, float("-inf"))
        if valid is not None:
            scores = tl.where(tl.load(valid + positions, exists, 0)[None, :] != 0, scores, float("-inf"))

        higher = tl.maximum(peak, tl.max(scores, 1))
        shrink, odds = tl.exp2(peak - higher), tl.exp2(scores - higher[:, None])
        if VALUE is not None:
            values = _load_rows(keys + rows * key_stride + PLAIN, exists, VALUE).to(plain.dtype)
        total = dot(odds.to(plain.dtype), values, total * shrink[:, None])
        peak, weight = higher, weight * shrink + tl.sum(odds, 1)
    return total, peak, weight


@triton.jit
def _nothing_seen(ROWS: tl.constexpr, WIDTH: tl.constexpr):
    """The peak starts finite, so that a query that sees no key subtracts no infinity from another."""
    total = tl.zeros((ROWS, max(16, triton.next_power_of_2(WIDTH))), tl.float32)
    return total, tl.full((ROWS,), -1e30, tl.float32), tl.zeros((ROWS,), tl.float32)


@triton.jit(do_not_specialize=["query_count", "key_count", "heads"])
def prefill(
    query, expanded, rope_keys, out, mask, scale, query_count, key_count, heads,
    query_strides, key_strides, rope_strides,
    PLAIN: tl.constexpr, ROTARY: tl.constexpr, VALUE: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Flash attention for a tile of the queries of one head. The last tiles see the most keys, and start first."""
    tiles = tl.cdiv(query_count, ROWS)
    queries = (tiles - 1 - tl.program_id(0) % tiles).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    head, sequence = (tl.program_id(0) // tiles % heads).to(tl.int64), (tl.program_id(0) // tiles // heads).to(tl.int64)
    present = queries < query_count
    query += sequence * query_strides[0] + head * query_strides[2]
    plain = _load_rows(query + queries * query_strides[1], present, PLAIN)
    rotary = _load_rows(query + queries * query_strides[1] + PLAIN, present, ROTARY)
    expanded += sequence * key_strides[0] + head * key_strides[2]
    rope_keys += sequence * rope_strides[0]
    valid = None if mask.valid is None else mask.valid + sequence * mask.valid_stride

    start, end, first, last = _ranges(mask, sequence, queries, present, query_count, key_count)
    total, peak, weight = _nothing_seen(ROWS, VALUE)
    if mask.start is None:  # whole tiles before the earliest end need no comparisons
        first = tl.min(tl.where(present, end, last), 0) // KEYS * KEYS
        total, peak, weight = _attend(
            total, peak, weight, plain, rotary, expanded, key_strides[1], rope_keys, rope_strides[1], valid,
            start, end, 0, first, scale, PLAIN, ROTARY, VALUE, KEYS, False,
        )  # fmt: skip
    total, peak, weight = _attend(
        total, peak, weight, plain, rotary, expanded, key_strides[1], rope_keys, rope_strides[1], valid,
        start, end, first, last, scale, PLAIN, ROTARY, VALUE, KEYS, True,
    )  # fmt: skip
    rows = out + ((sequence * query_count + queries) * heads + head) * VALUE
    _store_rows(rows, total / tl.where(weight > 0, weight, 1.0)[:, None], present, VALUE)


@triton.jit(do_not_specialize=["query_count", "key_count", "splits"])
def decode_split(
    absorbed, query, latents, rope_keys, parts, log_weights, mask, scale, query_count, key_count, splits,
    latent_strides, rope_strides,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, RANK: tl.constexpr, ROTARY: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """A tile of a sequence's (query, head) rows over one share of its keys. All heads read each latent once.

    The shares follow from the mask, on the device: spare room in the cache costs nothing and changes no bit.
    """
    tiles = tl.cdiv(query_count * HEADS, ROWS)
    own = tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)
    split, sequence = tl.program_id(0) // tiles % splits, (tl.program_id(0) // tiles // splits).to(tl.int64)
    present, rows = own < query_count * HEADS, sequence * query_count * HEADS + own
    start, end, first, last = _ranges(mask, sequence, own // HEADS, present, query_count, key_count)
    share = tl.cdiv(tl.maximum(last - first, 1), splits * KEYS) * KEYS
    first += split * share
    last = tl.minimum(last, first + share)

    plain = _load_rows(absorbed + rows * RANK, present, RANK)
    rotary = _load_rows(query + (rows + 1) * WIDTH - ROTARY, present, ROTARY)
    latents += sequence * latent_strides[0]
    rope_keys += sequence * rope_strides[0]
    valid = None if mask.valid is None else mask.valid + sequence * mask.valid_stride
    total, peak, weight = _nothing_seen(ROWS, RANK)
    total, peak, weight = _attend(
        total, peak, weight, plain, rotary, latents, latent_strides[1], rope_keys, rope_strides[1], valid,
        start, end, first, last, scale, RANK, ROTARY, None, KEYS, True,
    )  # fmt: skip
    rows = rows * splits + split
    tl.store(log_weights + rows, peak + tl.log2(weight), present)
    _store_rows(parts + rows * RANK, total / weight[:, None], present & (weight != 0), RANK)


@triton.jit(do_not_specialize=["splits"])
def merge_splits(parts, log_weights, out, splits, RANK: tl.constexpr, SPLITS: tl.constexpr, COLUMNS: tl.constexpr):
    row, shares = tl.program_id(0).to(tl.int64), tl.arange(0, SPLITS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    logs = tl.load(log_weights + row * splits + shares, shares < splits, float("-inf"))
    weights = tl.exp2(logs - tl.maximum(tl.max(logs), -1e30))
    mask = (logs != float("-inf")) & (columns < RANK)[None, :]
    values = tl.load(parts + (row * splits + shares) * RANK + columns[None, :], mask, 0.0)
    tl.store(out + row * RANK + columns, tl.sum(values * weights, 0) / tl.maximum(tl.sum(weights), 1.0), columns < RANK)
