"""The embedding, whose table may be packed."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import ops
from .matrix import HoldsMatrix


class Embedding(HoldsMatrix, nn.Embedding):
    """Of a packed table, only the rows that are looked up are dequantized."""

    def __init__(self, num_embeddings: int, embedding_dim: int, padding_idx: int | None = None) -> None:
        super().__init__(num_embeddings, embedding_dim, padding_idx)
        self.compute_dtype = torch.get_default_dtype()

    def forward(self, input: Tensor) -> Tensor:
        if not self.format.is_packed:
            return super().forward(input)
        rows = [F.embedding(input.flatten(), part) for part in self.operand().parts]
        values = ops.dequantize(ops.Weight.of(self.format, rows), self.compute_dtype)
        return values.view(*input.shape, self.embedding_dim)
