"""The cache: what it holds, what it leaves alone, and what survives a failed call. Stock is the oracle."""

import copy
import io
import pickle

import pytest
import torch
from transformers import AutoModelForCausalLM, DynamicCache, StaticCache
from transformers.cache_utils import Cache, DynamicLayer, Fp8QuantizedLayer

import modeling_deepseek_v3 as package
from modeling_deepseek_v3.layers.cache import Buffers
from tests.support import assert_close, stock_model, token_ids, write_checkpoint

IDS, OTHER = token_ids(1, 12), token_ids(1, 12, seed=1)
CACHES = {"dynamic": lambda config: DynamicCache(config=config), "static": lambda config: StaticCache(config, 16)}
any_cache = pytest.mark.parametrize("make", CACHES.values(), ids=CACHES)


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


@pytest.fixture
def moves(monkeypatch):
    """Grows by one whenever a layer's history is copied to new buffers."""
    made, allocate = [], Buffers.like
    monkeypatch.setattr(Buffers, "like", lambda *arguments: (made.append(1), allocate(*arguments))[1])
    return made


def lengths(cache):
    return [int(layer.get_seq_length()) for layer in cache.layers]


def saved_and_loaded(cache):
    torch.save(cache, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate",
    [lambda cache: pickle.loads(pickle.dumps(cache)), saved_and_loaded, copy.deepcopy],
    ids=["pickle", "torch.save", "deepcopy"],
)
def test_a_copy_holds_the_history_and_nothing_else(model, stock, duplicate):
    cache = model(IDS).cache
    cache.crop(-4)
    twin = duplicate(cache)
    for layer in twin.layers:
        assert type(layer) is DynamicLayer  # so that it opens without this package
        held = [x for x in vars(layer).values() if isinstance(x, torch.Tensor)]
        assert sum(x.untyped_storage().nbytes() for x in held) == 8 * (144 + 16) * 4
    model(OTHER[:, 8:], cache=cache)
    assert_close(model(IDS[:, 8:], cache=twin).logits, stock(IDS).logits[:, 8:], 1e-5)


def test_the_memory_behind_the_keys_holds_only_them_and_zeros(model):
    torch.use_deterministic_algorithms(True)  # which fills new memory with NaN
    try:
        keys = model(token_ids(2, 12)).cache.layers[0].keys
    finally:
        torch.use_deterministic_algorithms(False)
    assert torch.empty(0).set_(keys.untyped_storage()).count_nonzero() == keys.count_nonzero()


@pytest.mark.parametrize(
    "take", [lambda layer: layer.keys, lambda layer: layer.values[0, 0, -2:], lambda layer: layer.keys.numpy()]
)
def test_a_kept_tensor_outlasts_a_crop(model, stock, take):
    cache = model(IDS).cache
    kept = take(cache.layers[0])
    before = copy.deepcopy(kept)
    cache.crop(-4)
    logits = model(OTHER[:, 8:], cache=cache).logits
    assert (kept == before).all()
    assert_close(logits, stock(torch.cat([IDS[:, :8], OTHER[:, 8:]], 1)).logits[:, 8:], 1e-5)


def test_latents_that_a_hook_kept_outlast_a_crop(model):
    seen = []
    model.model.layers[0].self_attn.kv_b_proj.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs))
    cache = model(IDS).cache
    before = seen[0].clone()
    cache.crop(-4)
    model(OTHER[:, 8:], cache=cache)
    assert torch.equal(seen[0], before)


def test_the_history_is_copied_only_when_it_is_full_or_in_the_way(model, moves):
    cache = model(IDS[:, :8]).cache
    kept = [cache.layers[0].keys]
    for _ in range(3):
        model(IDS[:, 8:], cache=cache)
        assert cache.layers[0].keys.shape[2] == 12  # a look that keeps nothing
        cache.crop(-4)
    assert len(moves) == 3
    model(token_ids(1, 300), cache=cache)
    assert len(moves) == 6 and torch.equal(cache.layers[0].keys[:, :, :8], kept[0])


@pytest.mark.parametrize("options", [{"prompt_lookup_num_tokens": 3}, {"use_mtp": True, "num_mtp_drafts": 2}], ids=str)
def test_rejected_drafts_cost_no_copy(model, moves, options):
    model.generate(token_ids(1, 40) % 4 + 2, max_new_tokens=10, disable_compile=True, **options)
    assert len(moves) == 3 + ("use_mtp" in options)


def test_beam_search_keeps_its_spare_room(model, stock, moves):
    ours, expected = (each.generate(IDS, num_beams=3, max_new_tokens=6) for each in (model, stock))
    assert torch.equal(ours, expected) and len(moves) == 3


def test_keys_may_be_edited_or_replaced(model, stock):
    def logits(model):
        cache = model(IDS[:, :8]).cache
        cache.layers[0].keys.mul_(2)
        cache.layers[1].values = -cache.layers[1].values
        for layer in cache.layers:
            layer.keys, layer.values = layer.keys[:, :, 2:], layer.values[:, :, 2:]
        cache.crop(-1)
        cache.batch_repeat_interleave(2)
        return model(token_ids(2, 3), cache=cache).logits

    assert_close(logits(model), logits(stock), 1e-5)


def test_a_reset_cache_takes_another_batch(model, stock):
    cache = model(IDS).cache
    cache.reset()
    assert_close(model(token_ids(2, 5), cache=cache).logits, stock(token_ids(2, 5)).logits, 1e-5)


@any_cache
@pytest.mark.parametrize("fields", [{}, {"rope_interleave": False}, {"qk_rope_head_dim": 40}], ids=str)
@pytest.mark.parametrize("gradients", [False, True])  # the kernels, and the reference
def test_stock_and_we_continue_each_others_caches(tmp_path, make, fields, gradients):
    stock = stock_model(write_checkpoint(tmp_path, **fields))
    model = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    expected = stock(IDS).logits
    for turns in [(stock, model, stock), (model, stock, model)]:
        cache = make(model.config)
        with torch.set_grad_enabled(gradients):
            logits = [each(part, cache=cache).logits for each, part in zip(turns, IDS.split(4, 1), strict=True)]
        assert_close(torch.cat(logits, 1), expected, 1e-5)


@any_cache
@pytest.mark.parametrize(("held", "given"), [(1, 2), (2, 1)])
def test_a_wrong_batch_size_changes_nothing(model, stock, make, held, given):
    ids = token_ids(held, 12)
    cache = model(ids[:, :8], cache=make(model.config)).cache
    with pytest.raises((ValueError, RuntimeError)):
        model(token_ids(given, 4), cache=cache)
    assert lengths(cache) == [8, 8, 8]
    assert_close(model(ids[:, 8:], cache=cache).logits, stock(ids).logits[:, 8:], 1e-5)


def interrupt(*_):
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    "make", [*CACHES.values(), lambda _: Cache(layer_class_to_replicate=Fp8QuantizedLayer)], ids=[*CACHES, "quantized"]
)
@pytest.mark.parametrize("place", ["model.layers.1", "model.layers.2.mlp", "lm_head"])
@pytest.mark.parametrize("past", [0, 8])
def test_an_interrupted_call_can_be_repeated(model, make, place, past):
    cache, undisturbed = make(model.config), make(model.config)
    for each in (cache, undisturbed) if past else ():
        model(IDS[:, :past], cache=each)
    with model.get_submodule(place).register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        model(OTHER[:, past:], None, None, cache)
    assert torch.equal(model(IDS[:, past:], cache=cache).logits, model(IDS[:, past:], cache=undisturbed).logits)


@pytest.mark.parametrize("head", ["CausalLM", "SequenceClassification", "TokenClassification"])
@pytest.mark.parametrize("gradients", [False, True])
def test_a_failed_loss_changes_nothing(bf16_folder, head, gradients):
    model, cache = getattr(package.modeling, f"DeepseekV3For{head}").from_pretrained(bf16_folder), DynamicCache()
    with torch.set_grad_enabled(gradients):
        model(IDS[:, :8], cache=cache)
        with pytest.raises(ValueError, match=r"labels|batch_size"):
            model(IDS[:, 8:], past_key_values=cache, labels=torch.zeros(1, 7, dtype=torch.int64))
    assert lengths(cache) == [8, 8, 8]


def test_the_bare_model_undoes_a_failed_call(model):
    cache = model.model(IDS[:, :8]).cache
    with model.model.norm.register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        model.model(IDS[:, 8:], cache=cache)
    assert lengths(cache) == [8, 8, 8]


def test_a_compiled_model_continues_a_dynamic_cache(model, stock):
    cache = model(IDS[:, :8]).cache
    logits = torch.compile(model, fullgraph=True, backend="eager")(IDS[:, 8:10], cache=cache).logits
    logits = torch.cat([logits, model(IDS[:, 10:], cache=cache).logits], 1)
    assert_close(logits, stock(IDS).logits[:, 8:], 1e-5)
