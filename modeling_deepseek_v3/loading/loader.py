"""Carry out a load plan. Transformers finds the files and builds the model; we check the tensors and map them."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils.loading_report import LoadStateDictInfo

from ..auto_map import at_repository
from ..checkpoint.reading import read_shards
from ..checkpoint.tensors import EMBEDDING, TensorSpec, as_held, dtype_of, expected_tensors, layer_of, owner_of
from ..checkpoint.validation import as_published, is_unused, packed_others, refuse_unfit, spare_names, with_stored_mtp
from ..errors import CheckpointError, ConfigError, DeepseekV3Error, PlacementError, UnsupportedError
from ..formats import Format, Scheme, true_entry
from ..placement.plan import Placement
from ..placement.split import settle
from .assigning import assign, head_tensors, select_tensors
from .plan import LoadPlan
from .precision import Precision

# Transformers has no argument that reaches from `from_pretrained` to the loading of tensors.
current: ContextVar["Loader"] = ContextVar("loader")


class _GivenTensor(NamedTuple):
    """A tensor of a caller's `state_dict`, described as a stored one is."""

    tensor: Tensor
    shape: tuple[int, ...]
    dtype: str

    def map(self) -> Tensor:
        return self.tensor.detach().contiguous()


class Loader:
    def __init__(self, plan: LoadPlan) -> None:
        self.plan, self.source = plan, plan.gguf.model.paths[0] if plan.gguf else plan.source or "state_dict"
        self.has_filled = False
        self.placement: Placement | None = None

    def run(self, from_pretrained: Callable[..., Any], *args: Any) -> Any:
        """`from_pretrained` is Transformers' own, which comes back to `fill`."""
        plan, token = self.plan, current.set(self)
        source = None if plan.gguf else plan.source
        places_itself = (plan.placement or plan.ranks) and torch.get_default_device().type != "cpu"
        try:
            with torch.device("cpu") if places_itself else nullcontext():
                loaded = from_pretrained(source, *args, config=plan.config, **plan.arguments)
        finally:
            current.reset(token)
        if not self.has_filled:
            raise UnsupportedError(
                f"Transformers {transformers.__version__} did not call this package's loader, "
                "so the weights would be wrong: install a version that modeling-deepseek-v3 supports"
            )
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        if model.can_generate():
            model.generation_config.update(**plan.overrides)
        if self.placement:
            settle(model, self.placement)
        elif plan.ranks:
            plan.ranks.finish(model)
        elif plan.precision is None:
            _keep_activations_exact(model)
        if plan.gguf and plan.gguf.adapter:
            model.load_adapter(**plan.gguf.adapter)
        return loaded

    def fill(self, model: Any, state_dict: Any, files: Any, settings: Any) -> tuple[LoadStateDictInfo, Any]:
        """Give a model that was built without weights those of the files, or of `state_dict`."""
        self.has_filled = True
        origin = settings.pretrained_model_name_or_path  # the base model, where the source is an adapter
        if origin is not None and not Path(origin).exists() and hasattr(model.config, "auto_map"):
            model.config.auto_map = at_repository(model.config.auto_map, origin)
        if gguf := self.plan.gguf:
            found: Mapping[str, Any] = gguf.model.tensors
            model.name_or_path = model.config.name_or_path = gguf.origin
            model.base_model._gguf_vocab_size = model.config.vocab_size
        elif state_dict is None:
            found = read_shards(files, origin)
        else:
            found = {name: _GivenTensor(x, tuple(x.shape), dtype_of(x)) for name, x in state_dict.items()}
        stored = as_published(self.plan.renamed(found))
        architecture = with_stored_mtp(model.config.architecture, stored)
        model.config.num_nextn_predict_layers = architecture.num_nextn_predict_layers

        if self.plan.precision:
            missing = self._map(model, self.plan.precision, stored, settings)
            return LoadStateDictInfo(missing, set(), set(), [], {}, set()), None
        self._check_for_quantizer(model, stored, settings)
        model.dormant_mtp = {name: stored[name].map() for name in _mtp_names(model, stored)}
        info, index = PreTrainedModel._load_pretrained_model(model, state_dict, files, settings)
        may_be_new = head_tensors(model).keys() - {"lm_head.weight"}
        if missing := info.missing_keys - may_be_new - model.all_tied_weights_keys.keys():
            raise CheckpointError(f"{self.source}: {min(missing)} is missing")
        info.unexpected_keys -= model.dormant_mtp.keys()
        return info, index

    def _map(self, model: Any, precision: Precision, stored: Mapping[str, Any], settings: Any) -> set[str]:
        """Returns the names of the tensors that are new: those of a head."""
        architecture = model.config.architecture
        specs = list(expected_tensors(architecture))
        stored = select_tensors(model, specs, stored, precision.stated, settings, self.source)
        others = packed_others((owner_of(spec.name) for spec in specs), stored, precision.stated)
        linears = (*_projections(specs), *others)
        matrices = (*linears, *precision.stated.listed)
        formats = {module: precision.stored_format(module, stored) for module in matrices}
        held = {module: precision.held_format(module, format) for module, format in formats.items()}
        refuse_unfit(specs, held)
        if entry := true_entry({module: held[module] for module in linears}, precision.stated):
            model.config.quantization_config = entry

        tensors = {name: tensor.map() for name, tensor in stored.items()}
        if settings.disable_mmap:
            tensors = {name: tensor.clone() for name, tensor in tensors.items()}
        model._precision = precision
        model._spare = {name: tensors.pop(name) for name in spare_names(specs, stored, precision.stated)}
        model._unusually_stored = _unusual_dtypes(specs, formats, tensors) if precision.stated.is_savable else {}
        model.dormant_mtp = {name: tensors.pop(name) for name in _mtp_names(model, tensors)}

        prefix = "model" if model.base_model is model else ""
        if self.plan.ranks:
            return self.plan.ranks.fill(model, prefix, lambda root, path: assign(root, path, tensors, precision))
        if request := self.plan.placement:
            parts = as_held(expected_tensors(architecture, dtype=dtype_of(model)), held, stored)
            self.placement = request.plan(model, {part.name: part.nbytes for part in parts}, head_tensors(model))
            if precision.wanted and "disk" in self.placement.usage:
                raise PlacementError(
                    'Weights on "disk" are used as they are stored, but quantization_config asks to convert them. '
                    f"Run `deepseek-v3 convert` first.\n{self.placement}"
                )
        return assign(model, prefix, tensors, precision, self.placement)

    def _check_for_quantizer(self, model: Any, stored: Mapping[str, Any], settings: Any) -> None:
        """Transformers' loader runs the other quantization methods. It checks less, and drops MTP."""
        if settings.hf_quantizer is None:
            method = model.config.quantization.get("quant_method")
            raise ConfigError(f"quantization_config.quant_method is {method!r}, which Transformers does not know")
        if not settings.hf_quantizer.pre_quantized:
            specs = list(expected_tensors(model.config.architecture))
            for module in _projections(specs):
                if (format := Precision().stored_format(module, stored)).is_packed:
                    raise UnsupportedError(f"{self.source}: {module} is stored as {format}: convert it to BF16 first")
            select_tensors(model, specs, stored, Scheme(), settings, self.source)


@contextmanager
def refusing(source: object) -> Iterator[None]:
    """Name the file behind a bare error, and let out none that `pipeline` answers by loading the stock class.

    Nothing tells us whether `pipeline` is the caller.
    """
    try:
        yield
    except json.JSONDecodeError as error:
        raise CheckpointError(f"{source}: model.safetensors.index.json is not valid JSON: {error}") from error
    except KeyError as error:
        if error.args in (("metadata",), ("weight_map",)):
            raise CheckpointError(f"{source}: model.safetensors.index.json has no {error}") from error
        raise
    except torch.OutOfMemoryError:  # callers catch this one, and stock needs no less
        raise
    except OSError as error:
        raise CheckpointError(f"{source}: {error}") from error
    except (ValueError, TypeError, RuntimeError) as error:
        raise DeepseekV3Error(f"{source} cannot be loaded: {error}") from error


def _projections(specs: list[TensorSpec]) -> list[str]:
    return [owner_of(spec.name) for spec in specs if spec.kind == "projection"]


def _mtp_names(model: Any, tensors: Mapping[str, object]) -> list[str]:
    layers = model.config.architecture.mtp_layers
    return [name for name in tensors if layer_of(name) in layers and not is_unused(name)]


def _unusual_dtypes(
    specs: list[TensorSpec], formats: Mapping[str, Format], tensors: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Loading casts such a tensor, like Moonlight's BF16 router bias. If it does not change, saving undoes that."""
    plain = dtype_of(tensors[EMBEDDING])
    usual = {spec.name: spec.dtype for spec in specs if spec.kind == "router_bias"}
    parts = {format: format.parts(format.tile, plain) for format in set(formats.values())}
    usual |= {f"{module}.{part.key}": part.dtype for module, format in formats.items() for part in parts[format]}
    return {name: tensor for name, tensor in tensors.items() if dtype_of(tensor) != usual.get(name, plain)}


def _keep_activations_exact(model: Any) -> None:
    """compressed-tensors imitates a server's rounding of activations, and lets no gradient through that."""
    exact, dtype = {"input_activations": None, "output_activations": None}, model.dtype
    for module in model.modules():
        if (scheme := getattr(module, "quantization_scheme", None)) is not None:
            module.quantization_scheme = scheme.model_copy(update=exact)
            module.compute_dtype = dtype  # or peft would round an adapter to the dtype of the codes
