"""Check and time the kernels and the model on a GPU, in under nine minutes, and print one table."""

import argparse
import gc
import multiprocessing
import os
import pkgutil
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path

import torch
import transformers

from . import gpu_checks, measure
from .gpu_checks import Card, Row
from .gpu_checks._without_gpu import interpreted

Check = Callable[[Card], Iterator[Row]]

SECONDS = 500
# However long one check takes, it leaves this much for each later one.
SECONDS_KEPT_PER_CHECK = 12


def areas() -> list[str]:
    """The kernels come first, as all else rests on them. Compiling stock takes whatever time is left."""
    names = [module.name for module in pkgutil.iter_modules(gpu_checks.__path__) if not module.name.startswith("_")]
    return sorted(names, key=lambda name: (name != "kernels", name == "decode_speed"))


def checks_of(area: str) -> list[Check]:
    module = import_module(f"{gpu_checks.__name__}.{area}")
    return [check for name, check in vars(module).items() if name.startswith("check_")]


def run(checks: Sequence[Check], card: Card, seconds: float) -> Iterator[tuple[str, Row, str]]:
    """Each row with its area and verdict. A fault on a GPU spoils its process, so a failure starts a new one."""
    deadline, waiting = time.monotonic() + seconds, list(checks)
    context = multiprocessing.get_context("spawn")
    while waiting:
        ours, theirs = context.Pipe(duplex=False)
        worker = context.Process(target=_work, args=(waiting, card, theirs))
        worker.start()
        theirs.close()
        failure = None
        while waiting and failure is None:
            check = waiting.pop(0)
            area = check.__module__.rpartition(".")[2]
            limit = deadline - SECONDS_KEPT_PER_CHECK * len(waiting)
            while isinstance(message := _receive(ours, limit), Row):
                yield area, message, "ok" if message.met else "missed"
            if (failure := message) is not None:
                yield area, Row(check.__name__, failure), "FAILED"
        worker.kill()
        worker.join()


def _receive(connection: Connection, limit: float) -> Row | str | None:
    """A row, why the check failed, or None at its end."""
    try:
        return connection.recv() if connection.poll(max(limit - time.monotonic(), 0)) else "out of time"
    except EOFError:
        return "the process died"


def _work(checks: Sequence[Check], card: Card, connection: Connection) -> None:
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # only the table goes to standard output
    transformers.logging.disable_progress_bar()
    with interpreted() if card.is_rehearsal else nullcontext():
        for check in checks:
            print(f"{check.__module__}.{check.__name__}", flush=True)
            torch.manual_seed(0)
            try:
                for row in check(card):
                    connection.send(row)
                torch.get_device_module(card.device).synchronize()
            except Exception as error:
                traceback.print_exc()
                connection.send(repr(error)[:100])
                return
            gc.collect()
            torch.cuda.empty_cache()
            connection.send(None)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("areas", nargs="*", metavar="AREA", help=f"only these, of: {', '.join(areas())}")
    parser.add_argument("--rehearse", action="store_true", help="on CPU at toy size, in Triton's interpreter")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="the time for all checks (default: %(default)s)")
    options = parser.parse_args()
    if unknown := set(options.areas) - set(areas()):
        parser.error(f"no area {min(unknown)!r}; there are {', '.join(areas())}")
    if not options.rehearse and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU; --rehearse runs without one")

    os.environ["HF_HUB_OFFLINE"] = "1"
    checks = [check for area in options.areas or areas() for check in checks_of(area)]
    with tempfile.TemporaryDirectory() as folder:
        card = Card(torch.device("cpu" if options.rehearse else "cuda:0"), Path(folder))
        results = list(run(checks, card, options.seconds))
    name = "Rehearsal on CPU: no figure means anything" if options.rehearse else torch.cuda.get_device_name()
    print(f"{name}. PyTorch {torch.__version__}, Transformers {transformers.__version__}.\n")
    measure.print_table(
        ["Area", "Check", "Measured", "Beside", "Target", "Verdict"],
        [(area, *row[:4], verdict) for area, row, verdict in results],
    )
    return int(any(verdict == "FAILED" for *_, verdict in results))


if __name__ == "__main__":
    sys.exit(main())
