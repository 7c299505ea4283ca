"""The small trained checkpoint that the examples run on."""

from pathlib import Path

from modeling_deepseek_v3.conversion import upcycle

SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"
FOLDER = Path(__file__).resolve().parent.parent / "checkpoints" / "smollm2-135m-instruct-deepseek-v3-fp8"


def demo_model() -> str:
    """The checkpoint's folder. The first call downloads the source (270 MB) and rewrites it."""
    print(
        f"The demo model is {SOURCE}, rewritten with DeepSeek-V3's latent attention, experts and FP8 weights.\n"
        "DeepSeek did not train it: it knows only what that small model knows, and is often wrong.\n"
    )
    if not (FOLDER / "config.json").exists():
        upcycle(SOURCE, FOLDER)
    return str(FOLDER)
