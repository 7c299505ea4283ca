"""The processor that Numba compiles for. NUMBA_CPU_NAME and NUMBA_CPU_FEATURES can name another."""

import platform

import numba
import torch
from llvmlite import binding
from numba.core.codegen import get_host_cpu_features

_described = get_host_cpu_features() if numba.config.CPU_FEATURES is None else numba.config.CPU_FEATURES
FEATURES = {feature[1:] for feature in _described.split(",") if feature.startswith("+")}
IS_ARM = platform.machine().lower() in ("arm64", "aarch64")

_BYTE_DOT = """
define i32 @probe(<16 x i8> %a, <16 x i8> %b) {
  %wide_a = sext <16 x i8> %a to <16 x i32>
  %wide_b = sext <16 x i8> %b to <16 x i32>
  %products = mul <16 x i32> %wide_a, %wide_b
  %total = call i32 @llvm.vector.reduce.add.v16i32(<16 x i32> %products)
  ret i32 %total
}
declare i32 @llvm.vector.reduce.add.v16i32(<16 x i32>)
"""


def _emits_sdot() -> bool:
    """LLVM leaves `dotprod` out of an ARM host's features, and infers it from the processor's name."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    name = binding.get_host_cpu_name() if numba.config.CPU_NAME is None else numba.config.CPU_NAME
    machine = binding.Target.from_default_triple().create_target_machine(cpu=name, features=_described)
    return "sdot" in machine.emit_assembly(binding.parse_assembly(_BYTE_DOT))


# The kernels need fused multiply-add, and to widen FP16 in hardware.
IS_SUPPORTED = IS_ARM or {"fma", "f16c"} <= FEATURES
LANES = 16 if "avx512bw" in FEATURES else 8 if "avx2" in FEATURES else 4
VECTOR_BYTES = 4 * LANES
REGISTERS = 32 if LANES == 16 or IS_ARM else 16
CACHE_LINE = 64

# Each lane multiplies a pair of BF16 values at once, which is twice the rate of FP32.
HAS_BF16_PAIRS = {"avx512bw", "avx512bf16", "avx512vbmi"} <= FEATURES
# Each lane multiplies four bytes at once. Without VNNI, x86 takes three instructions for that.
HAS_VNNI = {"avx512vnni", "avx512vl"} <= FEATURES or ("avxvnni" in FEATURES and LANES < 16)
HAS_BYTE_DOTS = not IS_ARM or _emits_sdot()
# A matrix unit outruns any vector code on many rows, and PyTorch knows how to drive it.
HAS_MATRIX_UNIT = "amx-bf16" in FEATURES


def prefers_matrix_unit(dtype: torch.dtype, tokens: int) -> bool:
    return HAS_MATRIX_UNIT and dtype == torch.bfloat16 and tokens >= 64


def operand_dtype(*dtypes: torch.dtype) -> torch.dtype:
    """What values of these dtypes are multiplied as. Sums are always FP32."""
    fits_bf16 = set(dtypes) <= {torch.bfloat16, torch.float8_e4m3fn}
    return torch.bfloat16 if HAS_BF16_PAIRS and fits_bf16 else torch.float32
