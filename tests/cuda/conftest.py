from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch.utils.weak import WeakIdKeyDictionary


@pytest.fixture
def interpreter(request):
    """Kernels run in Triton's interpreter, on new memory full of NaN, and may touch only the tensors they were given.

    An indirect parameter names the card.
    """
    builder = pytest.importorskip("triton.runtime.interpreter").InterpreterBuilder
    from benchmarks.gpu_checks._without_gpu import interpreted

    extents, data_ptr = WeakIdKeyDictionary(), torch.Tensor.data_ptr

    def note_extent(tensor):
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        extents[tensor] = data_ptr(tensor), data_ptr(tensor) + last * tensor.itemsize
        return data_ptr(tensor)

    def checked(access, mask_place):
        def run(self, pointers, *rest):
            touched = pointers.data[np.broadcast_to(rest[mask_place].data, pointers.data.shape)]
            if touched.size:
                least, most = int(touched.min()), int(touched.max())
                assert any(low <= least and most <= high for low, high in extents.values()), "out of bounds"
            return access(self, pointers, *rest)

        return run

    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True)  # which makes `empty` fill with NaN
    with (
        interpreted(getattr(request, "param", "H100")),
        patch.object(torch.Tensor, "data_ptr", note_extent),
        patch.object(builder, "create_masked_load", checked(builder.create_masked_load, 0)),
        patch.object(builder, "create_masked_store", checked(builder.create_masked_store, 1)),
        torch.no_grad(),
    ):
        yield
    torch.use_deterministic_algorithms(False)
