"""The whole model on the Triton kernels, and under `torch.compile`."""

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, CompileConfig, StaticCache

from modeling_deepseek_v3.generation.fingerprint import fingerprint
from modeling_deepseek_v3.ops import KeyMask, Routing, Slots, kernels, reference, traced
from tests.cuda.operands import FP32, feed_forward, weight
from tests.formats.checkpoints import ENTRIES, write_pair
from tests.support import assert_close, stock_model, token_ids, write_checkpoint


def test_prefill_and_decode_in_the_interpreter_match_stock(model, stock, interpreter):
    ids, mask = token_ids(2, 6), torch.tensor([[1] * 6, [0, 0] + [1] * 4])
    expected = stock(ids, attention_mask=mask).logits
    first = model(ids[:, :5], attention_mask=mask[:, :5], use_cache=True)
    last = model(ids[:, 5:], attention_mask=mask, cache=first.cache)
    assert_close(torch.cat([first.logits, last.logits], 1)[mask.bool()], expected[mask.bool()], 1e-5)


def test_a_4_bit_model_in_the_interpreter_matches_stock(tmp_path, interpreter):
    packed, expanded = write_pair(tmp_path, ENTRIES["kimi"])
    model, ids = AutoModelForCausalLM.from_pretrained(packed, dtype=FP32), token_ids(1, 3)
    first = model(ids[:, :2], use_cache=True)
    last = model(ids[:, 2:], cache=first.cache)
    assert_close(torch.cat([first.logits, last.logits], 1), stock_model(expanded)(ids).logits, 1e-5)


def test_a_step_is_not_captured_if_a_matrix_has_no_decoder(tmp_path, interpreter):
    model = AutoModelForCausalLM.from_pretrained(write_pair(tmp_path, ENTRIES["kimi"])[0])
    assert fingerprint(model) is not None
    projection = model.model.layers[1].mlp.experts[0].up_proj
    projection.weight_scale = projection.weight_scale.repeat_interleave(2, 1)[:, ::2]
    assert fingerprint(model) is None


def test_adapter_gradients_in_the_interpreter_match_the_reference(tmp_path, interpreter, monkeypatch):
    folder = write_checkpoint(
        tmp_path, num_hidden_layers=1, first_k_dense_replace=0, n_routed_experts=2, n_group=1, topk_group=1
    )
    config = peft.LoraConfig(r=3, target_modules=["q_b_proj", "up_proj", "down_proj"], init_lora_weights=False)
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(folder, dtype=FP32), config)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]

    @torch.enable_grad()
    def gradients():
        return torch.autograd.grad(model(token_ids(1, 6), labels=token_ids(1, 6)).loss, trained)

    actual = gradients()
    monkeypatch.setattr(kernels, "for_device", lambda _: reference)
    for pair in zip(actual, gradients(), strict=True):
        assert_close(*pair, 1e-4)


@pytest.fixture
def fresh_dynamo():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


@pytest.fixture(scope="module")
def small_folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("small"), num_hidden_layers=2, n_routed_experts=4, n_group=2)


@torch.no_grad()
def test_fullgraph_with_a_static_cache_reaches_the_kernels(small_folder, fresh_dynamo):
    model, graphs = AutoModelForCausalLM.from_pretrained(small_folder, dtype=FP32), []

    def backend(graph, inputs):
        graphs.append({str(node.target) for node in graph.graph.nodes})
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled, ids = torch.compile(model, fullgraph=True, backend=backend), token_ids(2, 9)
    mask, cache = torch.tensor([[1] * 16, [0] + [1] * 15]), StaticCache(model.config, 16)
    steps = [compiled(part.clone(), attention_mask=mask, cache=cache).logits for part in ids.split([6, 1, 1, 1], 1)]
    assert_close(torch.cat(steps, 1)[:, 1:], model(ids, attention_mask=mask[:, :9]).logits[:, 1:], 1e-5)
    assert len(graphs) == 2  # one for the prompt, and one for every later step
    for name in ("linear", "swiglu", "experts", "route", "rope_and_store", "absorbed_attention"):
        assert f"deepseek_v3.{name}.default" in graphs[1]


def test_a_compile_config_asks_generate_for_torch_compile(small_folder, fresh_dynamo):
    model = AutoModelForCausalLM.from_pretrained(small_folder, dtype=FP32)
    config = CompileConfig(fullgraph=True, backend="eager", mode=None)
    config._compile_all_devices = True
    options = {"inputs": token_ids(1, 5), "max_new_tokens": 4, "cache_implementation": "static"}
    assert torch.equal(model.generate(**options, compile_config=config), model.generate(**options))
    assert hasattr(model, "_compiled_call")


@pytest.mark.parametrize("backend", ["cpu", "cuda"])
def test_custom_ops_keep_their_schemas_and_fakes(backend, request, monkeypatch):
    if backend == "cuda":
        request.getfixturevalue("interpreter")
    checked = []
    for name in ("linear", "swiglu", "experts", "route", "rope_and_store", "absorbed_attention", "expanded_attention"):

        def check(*arguments, op=getattr(traced, f"_{name}")):  # noqa: B008
            torch.library.opcheck(op, arguments, test_utils=("test_schema", "test_faketensor"))
            checked.append(op)
            return op(*arguments)

        monkeypatch.setattr(traced, f"_{name}", check)

    x, query, mask = torch.randn(2, 16), torch.randn(1, 2, 2, 12), KeyMask(torch.tensor([[1, 2]]))
    latents, keys, angles = torch.randn(1, 2, 16), torch.randn(1, 2, 4), torch.randn(1, 2, 2)
    experts = {1: feed_forward(16, 8, FP32, (2,)), 2: feed_forward(16, 8, FP32)}
    for name, arguments in {
        "linear": (x, weight(5, 16, FP32, (2, 3))._replace(bias=torch.randn(5))),
        "swiglu": (x, experts[1]),
        "experts": (x, torch.tensor([[0, 1], [2, 1]]), torch.rand(2, 2), experts),
        "rope_and_store": (query, latents, keys, angles, angles, True, Slots(latents.clone(), keys.clone(), 0)),
        "absorbed_attention": (query, latents, keys, weight(2 * 11, 16, FP32), mask, 0.3),
        "expanded_attention": (query, torch.randn(1, 2, 2, 11), keys, mask, 0.3),
    }.items():
        assert_close(getattr(traced, name)(*arguments), getattr(reference, name)(*arguments), 1e-5)
    arguments = x, torch.randn(4, 16), None, Routing(2, 1, 1, 1, True, False, 2.0)
    assert_close(traced.route(*arguments)[1], reference.route(*arguments)[1], 1e-5)
    assert len(checked) == 7
