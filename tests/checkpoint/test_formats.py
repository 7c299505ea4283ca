"""The format interface: what each format promises, and that a new one needs nothing but its line in the table."""

import json
import pickle
import re
from dataclasses import dataclass

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from modeling_deepseek_v3.conversion import convert, verify
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, FineGrainedFP8Config
from transformers.quantizers.quantizers_utils import should_convert_module

from modeling_deepseek_v3 import DeepseekV3Config, UnsupportedError, ops, plan_placement
from modeling_deepseek_v3.checkpoint.tensors import is_projection
from modeling_deepseek_v3.formats import METHODS, PLAIN, BlockFp8, Format, PackedIntegers, Part, Scheme, read_scheme
from tests.conversion.helpers import config_of
from tests.support import (
    TINY,
    assert_close,
    assert_same_bits,
    dequantized,
    edit_config,
    read_tensors,
    stock_model,
    token_ids,
    write_checkpoint,
)

load = AutoModelForCausalLM.from_pretrained
IDS = token_ids(2, 7)


@dataclass(frozen=True)
class Nibbles(Format):
    """Unlike block FP8 in every way: two values a byte, a scale a row, and no part called `weight`."""

    def parts(self, shape, dtype="bfloat16"):
        return Part("weight_packed", (shape[0], shape[1] // 2), "uint8"), Part("weight_step", shape[:1], "float32")

    def shape_of(self, first_part):
        return first_part[0], 2 * first_part[1]

    tile = (1, 2)

    def values(self, parts):
        return (torch.stack([parts[0] & 15, parts[0] >> 4], -1).flatten(1).float() - 8) * parts[1][:, None]

    def quantize(self, matrix):
        step = matrix.float().abs().amax(1) / 7
        codes = (matrix.float() / step[:, None]).round().add(8).byte()
        return codes[:, ::2] | codes[:, 1::2] << 4, step

    def to_entry(self, plain=()):
        return {"quant_method": "nibbles", "plain": list(plain)}


class NibblesScheme(Scheme):
    formats = (Nibbles(),)

    def format_of(self, projection):
        return PLAIN if projection in self.entry["plain"] else Nibbles()

    def with_plain(self, projections):
        return Nibbles().to_entry([*self.entry["plain"], *projections])


FORMATS = [PLAIN, BlockFp8(), BlockFp8((7, 20), ue8m0=True), Nibbles()]


@pytest.mark.parametrize("format", FORMATS, ids=str)
@given(st.integers(0, 2**16), st.integers(1, 300), st.integers(1, 150), st.tuples(*[st.floats(0, 0.99)] * 2))
def test_parts_values_and_windows_agree(format, seed, rows, half_columns, corner):
    matrix = torch.randn(rows, 2 * half_columns, generator=torch.Generator().manual_seed(seed))
    weight = ops.quantize(matrix, format)
    described = [(part.shape, getattr(torch, part.dtype)) for part in format.parts(matrix.shape, "float32")]
    assert [(part.shape, part.dtype) for part in weight.parts] == described
    values = ops.dequantize(weight, torch.float32)
    assert_close(values, matrix, 1 / 14)  # half a step of the coarsest
    top, left = (
        int(share * size) // tile * tile for share, size, tile in zip(corner, matrix.shape, format.tile, strict=True)
    )
    window = weight.window(range(top, rows), range(left, matrix.shape[1]))
    assert torch.equal(ops.dequantize(window, torch.float32), values[top:, left:])


@pytest.mark.parametrize("format", [*FORMATS[:3], PackedIntegers()], ids=str)
def test_a_format_survives_its_config_entry_and_pickling(format):
    entry = json.loads(json.dumps(format.to_entry(["model.layers.0.mlp.up_proj"])))
    scheme = pickle.loads(pickle.dumps(read_scheme(entry)))
    assert [scheme.format_of(f"model.layers.{layer}.mlp.up_proj") for layer in range(2)] == [PLAIN, format]


def exemptions(listed):
    scheme = read_scheme({"quant_method": "fp8", "modules_to_not_convert": listed})
    return lambda module: scheme.format_of(module) == PLAIN


WORDS = ["model", "layers", "1", "12", "mlp", "up_proj", "proj", ""]


@given(st.lists(st.lists(st.sampled_from([*WORDS, ".*", r"\d+"]), min_size=1, max_size=4).map(".".join), max_size=3))
def test_plain_modules_are_those_that_transformers_leaves_plain(listed):
    listed = [item for item in listed if item.strip(".")]
    is_exempt = exemptions(listed)
    for module in ("model.layers.1.mlp.up_proj", "model.layers.12.mlp.up_proj", "layers.1.o_proj"):
        assert is_exempt(module) != should_convert_module(module, listed)


def test_a_long_list_of_plain_modules_is_not_tried_as_patterns(monkeypatch):
    """V3 has 45,000 projections, and a list may name them all."""
    monkeypatch.setattr(re, "compile", lambda *_: pytest.fail("a name was compiled"))
    is_exempt = exemptions([f"experts.{n}.up_proj" for n in range(1000)])
    assert is_exempt("model.layers.3.mlp.experts.999.up_proj") and not is_exempt("experts.1000.up_proj")


@pytest.mark.parametrize(
    "listed", ["model.layers.1.mlp.experts", r"model\.layers\.1\.mlp\.experts\.\d+", "*.1.mlp.experts.*"]
)
def test_plain_modules_count_as_plain_everywhere(tmp_path, listed):
    def unpack(tensors):
        own = {name: tensors.pop(name) for name in list(tensors) if ".layers.1.mlp.experts." in name}
        tensors.update({name: tensor.bfloat16() for name, tensor in dequantized(own).items()})

    entry = BlockFp8().to_entry([listed])
    folder = write_checkpoint(tmp_path, edit=unpack, quantization_config=entry, num_nextn_predict_layers=0)
    stored = read_tensors(folder)
    held = sum(tensor.nbytes for name, tensor in stored.items() if ".experts." in name)
    assert plan_placement(config_of(folder), {"cpu": "1GB"}).usage["cpu"].expert_bytes == held
    assert load(folder, device_map="auto").placement().usage["cpu"].expert_bytes == held
    built = AutoModelForCausalLM.from_config(DeepseekV3Config.from_pretrained(folder), dtype=torch.bfloat16)
    assert {name: x.dtype for name, x in built.state_dict().items()} == {name: x.dtype for name, x in stored.items()}
    load(folder).save_pretrained(folder)
    assert config_of(folder)["quantization_config"] == entry


def test_a_plan_refuses_a_method_whose_bytes_it_does_not_know():
    with pytest.raises(UnsupportedError, match="bitsandbytes"):
        plan_placement(TINY | {"quantization_config": {"quant_method": "bitsandbytes"}}, {"cpu": "1GB"})


@pytest.mark.parametrize("how", ["save_pretrained", "convert"])
def test_ue8m0_survives_a_save(tmp_path, how):
    source = write_checkpoint(tmp_path / "source", quantization_config=BlockFp8(ue8m0=True).to_entry())
    load(source).save_pretrained(tmp_path / "out") if how == "save_pretrained" else convert(source, tmp_path / "out")
    assert config_of(tmp_path / "out")["quantization_config"]["scale_fmt"] == "ue8m0"
    assert_same_bits(read_tensors(tmp_path / "out"), read_tensors(source))


def test_ue8m0_asked_for_at_loading_gives_powers_of_two_and_says_so(bf16_folder, tmp_path):
    load(bf16_folder, quantization_config=FineGrainedFP8Config(scale_fmt="ue8m0")).save_pretrained(tmp_path)
    assert config_of(tmp_path)["quantization_config"]["scale_fmt"] == "ue8m0"
    scales = torch.cat([x.flatten() for name, x in read_tensors(tmp_path).items() if name.endswith("_scale_inv")])
    assert (scales.frexp().mantissa == 0.5).all()


@pytest.mark.parametrize("module", ["self_attn.o_proj", "self_attn.kv_b_proj", "mlp.experts.3.up_proj"])
def test_a_packed_weight_that_asks_for_a_gradient_is_refused(model, module):
    model.model.layers[1].get_submodule(module).requires_grad_(True)
    with pytest.raises(UnsupportedError, match="requires_grad"):
        model(IDS)
    with torch.no_grad():
        assert model(IDS).logits.isfinite().all()


@pytest.fixture
def nibbles(tmp_path, monkeypatch):
    """A checkpoint in a format that the package has never seen, and stock on the same values."""
    monkeypatch.setitem(METHODS, "nibbles", NibblesScheme)

    def pack(tensors, keeps_codes):
        for module in [name.removesuffix(".weight") for name in tensors]:
            if is_projection(module):
                parts = Nibbles().quantize(tensors.pop(f"{module}.weight"))
                stored = (
                    zip(Nibbles().keys, parts, strict=True) if keeps_codes else [("weight", Nibbles().values(parts))]
                )
                tensors.update({f"{module}.{key}": tensor for key, tensor in stored})

    packed, plain = (write_checkpoint(tmp_path / str(k), False, edit=lambda t, k=k: pack(t, k)) for k in (True, False))
    return edit_config(packed, quantization_config=Nibbles().to_entry()), plain


@pytest.mark.parametrize("device_map", [None, "disk"])
def test_a_new_format_loads_generates_and_saves(nibbles, tmp_path, device_map):
    (packed, plain), out = nibbles, tmp_path / "out"
    model, stock = load(packed, device_map=device_map), stock_model(plain)
    model.save_pretrained(out)
    assert_same_bits(read_tensors(out), read_tensors(packed))
    assert config_of(out)["quantization_config"] == Nibbles().to_entry()
    with torch.no_grad():
        assert_close(model.float()(IDS).logits, stock(IDS).logits)
    assert torch.equal(model.generate(IDS, max_new_tokens=12, use_mtp=True), stock.generate(IDS, max_new_tokens=12))


def test_a_new_format_is_planned_converted_and_verified(nibbles, tmp_path):
    packed, plain = nibbles
    experts = sum(x.nbytes for name, x in read_tensors(packed).items() if re.search(r"\.[12]\.mlp\.experts", name))
    assert plan_placement(config_of(packed), {"cpu": "1GB"}).usage["cpu"].expert_bytes == experts
    assert verify(packed, against=plain, tolerance=0).ok
    assert_same_bits(read_tensors(convert(packed, tmp_path / "copy")), read_tensors(packed))
    assert_same_bits(*(read_tensors(convert(one, tmp_path / f"fp8-{one.name}", to="fp8")) for one in nibbles))


def test_a_new_format_takes_an_adapter_and_merges_it(nibbles):
    def tune(folder):
        model = load(folder, dtype=torch.float32)
        torch.manual_seed(0)
        model = get_peft_model(model, LoraConfig(init_lora_weights=False))
        model(IDS, labels=IDS).loss.backward()
        gradients = torch.cat([x.grad.flatten() for x in model.parameters() if x.requires_grad])
        return gradients, model.merge_and_unload()(IDS).logits

    for actual, expected in zip(*map(tune, nibbles), strict=True):
        assert_close(actual, expected)
