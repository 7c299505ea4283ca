"""A later release of a library, in which one name is another throughout, and our patch of it was never applied."""

import gc
import sys
from contextlib import contextmanager
from functools import cache
from types import CodeType, FunctionType

import pytest
from transformers.generation.utils import GENERATION_MODES_MAPPING

from modeling_deepseek_v3.integrations import patching

LIBRARIES = ("accelerate", "peft", "transformers", "trl")


@contextmanager
def renamed(name):
    """Only in the modules that had been imported when this was first called."""
    namespaces, functions = _contents()
    with pytest.MonkeyPatch.context() as release:
        for namespace in namespaces:
            if name in vars(namespace):
                release.setattr(namespace, f"{name}_v2", _unpatched(vars(namespace)[name]), raising=False)
                release.delattr(namespace, name)
        for mode, method in GENERATION_MODES_MAPPING.items():  # `generate` finds these by name
            release.setitem(GENERATION_MODES_MAPPING, mode, _recoded(method, name))
        for function, words in functions.items():
            if name in words:
                release.setattr(function, "__code__", _recoded(function.__code__, name))
        patching.exists.cache_clear()
        try:
            yield
        finally:
            patching.exists.cache_clear()


@cache
def _contents():
    def is_theirs(module):
        return str(module).partition(".")[0] in LIBRARIES

    objects = gc.get_objects()
    modules = [module for name, module in sys.modules.items() if is_theirs(name)]
    classes = [one for one in objects if issubclass(type(one), type) and is_theirs(vars(one).get("__module__"))]
    functions = [one for one in objects if type(one) is FunctionType and is_theirs(one.__globals__.get("__name__"))]
    return modules + classes, {function: _words(function.__code__) for function in functions}


def _words(code):
    inner = (_words(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return {*code.co_names, *(constant for constant in code.co_consts if isinstance(constant, str))}.union(*inner)


def _recoded(value, name):
    if isinstance(value, CodeType):
        return value.replace(co_names=_recoded(value.co_names, name), co_consts=_recoded(value.co_consts, name))
    if isinstance(value, tuple):
        return tuple(_recoded(item, name) for item in value)
    return f"{name}_v2" if isinstance(value, str) and value == name else value


def _unpatched(value):
    if isinstance(value, classmethod):
        return classmethod(_unpatched(value.__func__))
    return value.__wrapped__ if isinstance(value, FunctionType) and value.__globals__ is vars(patching) else value
