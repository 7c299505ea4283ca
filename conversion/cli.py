"""The command line. Each subcommand passes the options that were given to the function of its name."""

import gc
import json
import sys
import warnings
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from modeling_deepseek_v3.errors import DeepseekV3Error

from .display import one_line

_SOURCE = "a folder, a hub id, FILE.gguf or HUB_ID:FILE.gguf"
_FOLDER = "a folder or a hub id"


def main() -> int:
    # Searching PyTorch's modules for garbage, while they load and again at exit, would add a third to a short run.
    gc.set_threshold(500_000)
    status = run(sys.argv[1:])
    if "triton" not in sys.modules:  # which would report its uncollected objects as leaks
        gc.freeze()
    return status


def run(arguments: Sequence[str]) -> int:
    options = vars(_parser().parse_args(arguments))
    command, as_json = options.pop("command"), options.pop("json", False)
    options |= {name: dict(value) for name, value in options.items() if isinstance(value, list)}
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: _say(f"warning: {message}")
            result = getattr(sys.modules[__package__], command)(**options)
        if isinstance(result, Path):
            print(f"Wrote {one_line(result)}")
        else:
            print(json.dumps(result.to_dict(), indent=2) if as_json else result)
    except (DeepseekV3Error, OSError) as error:
        _say(f"error: {error}")
        return 1
    except KeyboardInterrupt:
        _say("interrupted; the same command continues from here" if command == "convert" else "interrupted")
        return 130
    return 0 if getattr(result, "ok", True) else 1


def _say(message: str) -> None:
    print(f"deepseek-v3: {one_line(message)}", file=sys.stderr)


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        _say(f"error: {message} (see {self.prog} --help)")
        sys.exit(2)


def _parser() -> ArgumentParser:
    parser = _Parser(prog="deepseek-v3", description="Work on DeepSeek-V3 checkpoints of any size, with no GPU.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> Any:
        return commands.add_parser(name, help=summary, description=summary, argument_default=SUPPRESS).add_argument

    convert = command("convert", "change a checkpoint's precision or layout, shorten it, or merge a LoRA adapter")
    convert("source", metavar="SOURCE", help=_SOURCE)
    convert("out", metavar="OUT", help="the folder to write; a run that was interrupted there is continued")
    convert("--to", choices=("fp8", "int4", "bf16", "fp16"), help="default: as stored, but bf16 with --adapter")
    convert("--ue8m0", action="store_true", help="with --to fp8: scales that are powers of two, as in V3.1")
    convert("--model-parallel", type=int, metavar="N", help="write DeepSeek's inference layout, for N ranks")
    convert("--shard-size", metavar="SIZE", help="the largest shard of the published layout (default: 5GB)")
    convert("--layers", type=int, metavar="N", help="keep only the first N layers")
    convert("--drop-mtp", action="store_true", help="leave out the multi-token prediction layers")
    convert("--adapter", metavar="ADAPTER", help=f"merge this LoRA adapter: {_FOLDER}")

    verify = command("verify", "list broken shards and missing, extra, misshapen and non-finite tensors")
    verify("checkpoint", metavar="CHECKPOINT", help=_SOURCE)
    verify("--against", metavar="OTHER", help="also list the largest errors against this checkpoint")
    verify("--tolerance", type=float, metavar="ERROR", help="with --against: fail above this relative error")

    inspect = command("inspect", "show a model's layers, parameters, bytes, cache and placement, reading no weights")
    inspect("source", metavar="CONFIG_OR_CHECKPOINT", help=f"a config file, {_SOURCE}")
    pairs = {"type": _pair, "action": "append"}
    inspect("--set", dest="overrides", metavar="FIELD=VALUE", help="change a field: n_routed_experts=512", **pairs)
    inspect("--context", type=int, metavar="TOKENS", help="size the cache for this many tokens (default: up to 32768)")
    inspect("--memory", dest="max_memory", metavar="DEVICE=SIZE", help="plan for a device: 0=80GiB, cpu=1TB", **pairs)

    upcycle = command("upcycle", "rewrite a Llama or Granite checkpoint as DeepSeek-V3 without changing its function")
    upcycle("source", metavar="SOURCE", help=_FOLDER)
    upcycle("out", metavar="OUT", help="the folder to write")
    upcycle("--to", metavar="PRECISION", help="any that convert takes (default: fp8)")
    upcycle("--experts", type=int, metavar="N", help="routed experts in each MoE layer (default: 8; not for Granite)")
    upcycle("--dense-layers", type=int, metavar="N", help="first layers that stay dense (default: 1; not for Granite)")

    finish = command("finish", "complete a save or a conversion that was stopped while its files moved into place")
    finish("out", metavar="FOLDER")

    for add in (convert, verify):
        add("--config", metavar="FILE", help="the config of a checkpoint that has none, as DeepSeek's script leaves it")
    for add in (convert, upcycle):
        add("--overwrite", action="store_true", help="replace the checkpoint in OUT, once the new one is complete")
    for add in (verify, inspect):
        add("--json", action="store_true", help="print JSON")
    return parser


def _pair(text: str) -> tuple[str, Any]:
    """NAME=VALUE, where the value is JSON or else a plain word."""
    name, equals, value = text.partition("=")
    if not equals:
        raise ArgumentTypeError(f"{text!r} has no '='")
    try:
        return name, json.loads(value)
    except ValueError:
        return name, value
