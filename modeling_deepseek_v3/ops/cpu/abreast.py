"""One span of several rows, decoded with a row in each lane. So scales are vectors, and no sum runs across lanes."""

from collections.abc import Sequence
from functools import reduce
from operator import mul

from llvmlite import ir

from ...formats.coding import Number
from .digits import digits_of, quads_of, step_of
from .dots import PER_LANE
from .language import I8, I32, Value, read, shuffle
from .permutes import Bytes, joined
from .spans import Span
from .target import LANES, VECTOR_BYTES

_PIECE = 16  # bytes: within so many, every processor shuffles cheaply


class BytesAbreast(Bytes):
    """For a row in each lane. It transposes the stored bytes, which are fewer than the decoded ones."""

    def __init__(self, addresses: Sequence[Value], length: int) -> None:
        self._addresses, self._length = addresses, length
        self._window = min(_PIECE, 1 << length.bit_length() - 1)
        self._words: dict[int, list[Value]] = {}

    def pick(self, starts: Sequence[int], size: int) -> Value:
        """For one row after another, the integers of `size` bytes at these offsets. They must fit a lane."""
        places = [self._place(start + byte) for start in starts for byte in range(size)]
        sources = list(dict.fromkeys(word for word, _ in places))
        words = [self._words_from(first)[index].view(I8, VECTOR_BYTES) for first, index in sources]
        own = [sources.index(word) * VECTOR_BYTES + byte for word, byte in places]
        assert len(words) <= 2
        if len(own) < 4 and own == list(range(own[0], own[0] + len(own))):  # a shift costs less than a shuffle
            picked = (words[0].view(I32, LANES) >> 8 * own[0]).cast("trunc", ir.IntType(8 * len(own)))
        else:
            picked = shuffle(words[0], words[-1], (4 * lane + byte for lane in range(LANES) for byte in own))
        return picked.view(ir.IntType(8 * size), len(starts) * LANES)

    def _place(self, byte: int) -> tuple[tuple[int, int], int]:
        first = min(byte // self._window * self._window, self._length - self._window)
        return (first, (byte - first) // 4), (byte - first) % 4

    def _words_from(self, first: int) -> list[Value]:
        if first not in self._words:
            loads = [read(address + first, ir.VectorType(I8, self._window)) for address in self._addresses]
            pieces = [shuffle(x, x, (byte % self._window for byte in range(_PIECE))).view(I32, 4) for x in loads]
            self._words[first] = _transposed([joined(pieces[index::4]) for index in range(4)])
        return self._words[first]


def _transposed(vectors: list[Value]) -> list[Value]:
    """Of four vectors, each square of four words by four."""
    for _ in range(2):
        vectors = [_alternate(vectors[pair], vectors[pair + 1], side) for side in (0, 1) for pair in (0, 2)]
    return vectors


def _alternate(first: Value, second: Value, side: int) -> Value:
    """In each four lanes, the even or the odd ones of `first`, and then those of `second`."""
    quads = range(side, LANES, 4)
    return shuffle(first, second, (quad + lane + vector for quad in quads for vector in (0, LANES) for lane in (0, 2)))


class SpanAbreast(Span):
    """value = (digit - bias) × scale + offset"""

    def step(self, index: int) -> list[Value]:
        """A vector of digits for every four of its columns, their scale, and their offset if the format has any."""
        length = step_of(self._decoder)
        quads = quads_of(self._decoder)[index * length // PER_LANE : (index + 1) * length // PER_LANE]
        return [*map(self.digits, quads), *self._terms(index * length)]

    def _terms(self, column: int) -> list[Value]:
        coding = self._coding

        def product(*numbers: Number) -> Value:
            return reduce(mul, (self._read([(number, column)]) for number in numbers))

        scale = product(*coding.scales) / product(coding.divisor) if coding.divisor else product(*coding.scales)
        terms = [scale * digits_of(self._decoder).unit]
        if coding.zero:
            terms.append(product(coding.zero) * scale * -1.0)
        elif coding.offsets:
            terms.append(product(*coding.offsets) * (-1.0 if coding.subtracts_offsets else 1.0))
        return terms
