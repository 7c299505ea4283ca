"""`generate` replays its decode step: the host runs none of the model's Python, and on a GPU never waits for it."""

import threading
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, Self
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin, PreTrainedModel
from transformers.cache_utils import Cache, StaticLayer

from .. import ops
from ..layers.cache import LatentLayer, is_plain
from ..layers.experts import before_replayed_experts
from .fingerprint import fingerprint
from .graphs import CAPTURES, Graph
from .watch import ExpertChanged, Watch
from .workspace import Workspace

MOST_QUERIES = 8
# Steps of a form that run plainly before it is captured. A recording costs as much as several, and saves less.
PLAIN_STEPS = {"cuda": 0, "cpu": 8}
# A larger workspace is freed with its cache. Beside a prompt that fills it, a new capture costs little.
_MOST_KEPT_BYTES = 2**28
_CONSTANTS = (bool, int, float, str, type(None))


@dataclass
class _Captures:
    """What a model keeps between calls of `generate`, for as long as its fingerprint holds."""

    fingerprint: object
    steps: Counter[Hashable] = field(default_factory=Counter)
    unrepeatable: set[Hashable] = field(default_factory=set)
    in_use: WeakKeyDictionary[Cache, dict[range, Workspace]] = field(default_factory=WeakKeyDictionary)
    kept: dict[range, Workspace] = field(default_factory=dict)

    def is_due(self, key: Hashable, device: torch.device) -> bool:
        self.steps[key] += 1
        return self.steps[key] > PLAIN_STEPS[device.type] and key not in self.unrepeatable

    def workspace(self, cache: Cache, indices: range, layers: dict[int, Any], end: int) -> Workspace:
        own, kept = self.in_use.setdefault(cache, {}), self.kept
        if indices not in own or not own[indices].holds(layers, end):
            own.pop(indices, None)
            with _lock:
                if indices in kept and kept[indices].lend_to(layers, end):
                    own[indices] = kept[indices]
                else:
                    kept.pop(indices, None)
                    own[indices] = workspace = Workspace(layers, end)
                    if not workspace.is_static and workspace.nbytes <= _MOST_KEPT_BYTES:
                        kept[indices] = workspace
        return own[indices]


# Not on the model, which must stay fit to copy and pickle.
_captures: WeakKeyDictionary[Any, _Captures] = WeakKeyDictionary()
_runners: WeakSet["StepRunner"] = WeakSet()
_lock = threading.RLock()


class StepRunner:
    """Runs the steps of one call of `generate`. Each is replayed if it can be, and else called."""

    def __init__(self, model: Any) -> None:
        self.model, self.device, self.thread = model, model.device, threading.get_ident()
        self.captures: _Captures | None = None  # None while the model cannot be captured
        self.watch: Watch | None = None
        self._has_looked = False
        with _lock:
            _runners.add(self)

    def may_capture(self) -> bool:
        """A CPU's first token need not wait for the answer. On a GPU it decides when `generate` checks for the end."""
        if self.device.type == "cpu":
            return True
        self._follow_model()
        return self.captures is not None

    def is_stale(self) -> bool:
        """A logits processor, a streamer or another thread may change the model in the middle of a call."""
        return self.watch is not None and not self.watch.latest_step_holds()

    def _follow_model(self) -> None:
        facts, self._has_looked = fingerprint(self.model), True
        with _lock:
            if facts is None:
                _captures.pop(self.model, None)
                self.captures = None
            elif self.captures is None or self.captures.fingerprint != facts:
                if self.model not in _captures or _captures[self.model].fingerprint != facts:
                    _captures[self.model] = _Captures(facts)
                self.captures = _captures[self.model]
        # On a GPU the host does not learn which experts are chosen, but it reads them all while the last step runs.
        self.watch = None if facts is None else Watch(self.model, experts_when_chosen=self.device.type == "cpu")

    def __call__(
        self,
        name: str,
        function: Callable[..., Any],
        cache: Any,
        layers: range,
        attention_mask: Tensor | None = None,
        **inputs: Any,
    ) -> Any:
        """`function(cache=cache, attention_mask=attention_mask, **inputs)`.

        It must append to each of these layers of the cache as many positions as its first input, (B, Q, ...), has.
        """
        if not self._has_looked or (self.watch is not None and not self.watch.allows_next_step()):
            self._follow_model()
        captures, filled = self.captures, _filled_layers(cache, layers)
        form = None if captures is None else self._form(filled, attention_mask, inputs)
        key = name, attention_mask is None, form
        if captures is None or form is None or not captures.is_due(key, self.device):
            return function(cache=cache, attention_mask=attention_mask, **inputs)

        length, queries = filled[layers[0]].get_seq_length(), _first_tensor(inputs).shape[1]
        workspace = captures.workspace(cache, layers, filled, length + queries if isinstance(length, int) else 0)
        workspace.prepare(length, attention_mask)
        if (graph := workspace.graphs.get(key)) is not None:
            graph = self._replay(graph, inputs)
        else:
            graph = self._capture(captures, workspace, key, function, inputs, attention_mask is not None)
        if graph is None:
            return function(cache=cache, attention_mask=attention_mask, **inputs)
        _advance(filled, length, queries)
        return graph.outputs(cache)

    def _replay(self, graph: Graph, inputs: dict[str, Any]) -> Graph | None:
        assert self.watch is not None
        token = before_replayed_experts.set(self.watch.check_chosen)
        try:
            graph.run(inputs)
        except ExpertChanged:
            self._follow_model()
            return None
        finally:
            before_replayed_experts.reset(token)
        return graph

    def _capture(self, captures: _Captures, workspace: Workspace, key: Hashable, *step: Any) -> Graph | None:
        with _lock:
            # While a CUDA graph is captured, PyTorch refuses to draw random numbers for any other thread.
            if self.device.type == "cuda" and any(runner.thread != self.thread for runner in _runners):
                return None
            self._follow_model()  # the graph outlives this call, so every expert must be as the fingerprint says
            if self.captures is not captures:
                return None
            graph = workspace.capture(*step)
        if graph.replay is None:
            captures.unrepeatable.add(key)
        else:
            workspace.graphs[key] = graph
        return graph

    def _form(self, layers: dict[int, Any], mask: Tensor | None, inputs: dict[str, Any]) -> Hashable | None:
        """What tells one graph from another, or None for a step that is left to the plain call and its checks."""
        if not layers:
            return None
        first, (batch, queries) = next(iter(layers.values())), _first_tensor(inputs).shape[:2]
        if queries > MOST_QUERIES or batch != _extent(first)[0] or first.device != self.device:
            return None
        end = first.length + queries if type(first) is LatentLayer else 0
        # A full cache is an error. On a GPU the kernel raises it, since reading the length would mean waiting.
        if type(first) is StaticLayer and first.keys.is_cpu and first.get_seq_length() + queries > first.max_cache_len:
            return None
        if mask is not None and (mask.ndim != 2 or len(mask) != batch or mask.shape[1] < end):
            return None
        if not all(isinstance(value, (Tensor, *_CONSTANTS)) for value in inputs.values()):
            return None
        return tuple((name, (x.shape, x.dtype, x.device) if isinstance(x, Tensor) else x) for name, x in inputs.items())


def _filled_layers(cache: Any, indices: range) -> dict[int, Any]:
    """The layers, if they are of one kind and length and a kernel may write to them. Else none."""
    if not is_plain(cache) or indices.stop > len(cache.layers):
        return {}
    layers = {index: cache.layers[index] for index in indices}
    extents = set(map(_extent, layers.values()))
    return layers if len(extents) == 1 and all(extents) else {}


def _extent(layer: Any) -> tuple[int, ...]:
    """The batch size, then what else like layers share. Empty for a layer that no replay may write to."""
    if type(layer) is LatentLayer and layer.is_buffered and layer.length:
        return layer.buffers.batch, layer.length
    return layer.keys.shape if type(layer) is StaticLayer and layer.is_initialized else ()


def _first_tensor(inputs: dict[str, Any]) -> Tensor:
    return next(value for value in inputs.values() if isinstance(value, Tensor))


def _advance(layers: dict[int, Any], length: int | Tensor, queries: int) -> None:
    if isinstance(length, Tensor):
        torch._foreach_add_([layer.cumulative_length for layer in layers.values()], queries)
    else:
        for layer in layers.values():
            layer.length = length + queries


def _call_plainly(name: str, function: Callable[..., Any], cache: Any, layers: range, **inputs: Any) -> Any:
    return function(cache=cache, **inputs)


class CapturedDecodeMixin(PreTrainedModel, GenerationMixin):
    """Takes the place of Transformers' automatic `torch.compile`, which a `compile_config` still asks for.

    Its loops then also check for the end one step late, so that on a GPU the next step is always queued.
    """

    def _valid_auto_compile_criteria(self, model_kwargs: dict[str, Any], generation_config: GenerationConfig) -> bool:
        config = generation_config  # this call's own copy: its `compile_config` carries the runner
        if isinstance(config.compile_config, StepRunner):
            return True
        if config.compile_config is not None:
            return super()._valid_auto_compile_criteria(model_kwargs, config)
        # An assistant is called anew for every few tokens, too often to take its fingerprint.
        if config.disable_compile or config.output_attentions or config.is_assistant:
            return False
        if not is_plain(model_kwargs.get("cache")):
            return False
        if not self._runs_on_kernels() or not (runner := StepRunner(self)).may_capture():
            _captures.pop(self, None)
            return False
        config.compile_config = runner
        return True

    def _runs_on_kernels(self) -> bool:
        device, table = self.device.type, self.get_input_embeddings().weight
        has_kernels = device in CAPTURES and ops.backend(table, self.dtype) is not ops.reference
        return has_kernels and not (torch.is_autocast_enabled(device) or self.config.output_attentions)

    def get_compiled_call(self, compile_config: Any) -> Callable[..., Any]:
        if not isinstance(compile_config, StepRunner):
            return super().get_compiled_call(compile_config)
        layers = range(self.config.num_hidden_layers)
        return lambda cache=None, **inputs: compile_config("model", self, cache, layers, **inputs)

    def step_runner(self, model_kwargs: dict[str, Any], generation_config: GenerationConfig) -> Callable[..., Any]:
        """What runs a step of one's own in this call of `generate`: a `StepRunner`, or a plain call of its form."""
        self._valid_auto_compile_criteria(model_kwargs, generation_config)
        runner = generation_config.compile_config
        return runner if isinstance(runner, StepRunner) else _call_plainly

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        """`model.cpu()` leaves nothing on the GPU."""
        _captures.pop(self, None)
        return super()._apply(*args, **kwargs)
