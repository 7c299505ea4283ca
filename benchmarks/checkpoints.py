"""The time and the anonymous memory that loading and saving take."""

import argparse
import tempfile
import time

from transformers import AutoModelForCausalLM

from .measure import GB, PeakAnonymousMemory, memory_bytes, print_table
from .shapes import CHECKPOINTS, SHAPES, checkpoint


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", nargs="?", choices=SHAPES, default="lite")
    folder = checkpoint(parser.parse_args().shape)
    rows = []

    def measure(name, work):
        before, start = memory_bytes("RssAnon"), time.perf_counter()
        with PeakAnonymousMemory() as peak:
            result = work()
        rows.append((name, f"{time.perf_counter() - start:.2f}", f"{(peak.bytes - before) / GB:.3f}"))
        return result

    model = measure("from_pretrained", lambda: AutoModelForCausalLM.from_pretrained(folder))
    with tempfile.TemporaryDirectory(dir=CHECKPOINTS) as scratch:
        measure("save_pretrained", lambda: model.save_pretrained(scratch))
    print(f"{folder.name}: {sum(path.stat().st_size for path in folder.glob('*.safetensors')) / GB:.1f} GB")
    print_table(("Call", "Seconds", "Added anonymous memory, GB"), rows)


if __name__ == "__main__":
    main()
