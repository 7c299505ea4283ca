"""Starts the `deepseek-v3` command, which builds no model, without importing Transformers: that takes seconds."""

import sys
from importlib.util import find_spec, module_from_spec


def main() -> int:
    # The package's own `__init__` registers the model. Its modules need only that the package is there.
    spec = find_spec("modeling_deepseek_v3")
    assert spec is not None
    sys.modules.setdefault(spec.name, module_from_spec(spec))
    from modeling_deepseek_v3.conversion import cli

    return cli.main()
