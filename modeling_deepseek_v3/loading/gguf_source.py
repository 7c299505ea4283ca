"""What `gguf_file` means among the arguments of `from_pretrained`."""

from typing import Any, NamedTuple, Self

from transformers import GenerationConfig
from transformers.integrations.peft import maybe_load_adapters

from .. import integrations
from ..checkpoint.gguf import GgufModel
from ..checkpoint.gguf.config import read_generation_config
from ..checkpoint.gguf.finding import find_model
from ..checkpoint.hub import hub_arguments
from ..configuration import DeepseekV3Config
from ..errors import UnsupportedError

_NOT_FOR_GGUF = ("state_dict", "variant", "key_mapping", "use_safetensors")


class GgufSource(NamedTuple):
    """Transformers would run its own quantizer on the file. So it is told of no source, and we do what it leaves."""

    model: GgufModel
    origin: str  # the folder or repository of the file
    adapter: dict[str, Any] | None  # the arguments of `load_adapter`, if the source is an adapter on that file

    @classmethod
    def take(cls, source: Any, arguments: dict[str, Any]) -> Self | None:
        """Out of the arguments of `from_pretrained`."""
        if not (file := arguments.pop("gguf_file", None)):
            return None
        integrations.require("GGUF")
        for name in _NOT_FOR_GGUF:
            if arguments.get(name):
                raise UnsupportedError(f"{name} cannot be combined with gguf_file")
        hub = hub_arguments(arguments)
        adapter, origin, options = maybe_load_adapters(source, hub, **arguments.pop("adapter_kwargs", None) or {})
        options = {name: value for name, value in hub.items() if value and name != "subfolder"} | options
        name = arguments.pop("adapter_name", "default")
        loading = {"peft_model_id": adapter, "adapter_name": name, "adapter_kwargs": options} if adapter else None
        return cls(find_model(origin, hub | {"gguf_file": file}), str(origin or ""), loading)

    def supply_configs(self, config_class: type[DeepseekV3Config], arguments: dict[str, Any]) -> None:
        """The file stands in for config.json and generation_config.json."""
        if arguments.get("config") is None:
            arguments["config"] = config_class.from_dict(self.model.config)
        if arguments.get("generation_config") is None:
            arguments["generation_config"] = GenerationConfig(**read_generation_config(self.model.metadata))
        if getattr(arguments["config"], "dtype", None) is None and arguments.get("dtype") in (None, "auto"):
            arguments["dtype"] = arguments.pop("torch_dtype", None) or self.model.config["torch_dtype"]
