"""A GGUF model computes what stock does on the dequantized weights, and every feature works on it."""

import copy

import gguf
import pytest
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification, GgufConfig

from modeling_deepseek_v3 import DeepseekV3ForCausalLM, Int4Config, UnsupportedError
from modeling_deepseek_v3.generation import captured
from modeling_deepseek_v3.generation.fingerprint import fingerprint
from modeling_deepseek_v3.ops.recording import record
from tests.gguf_files.writing import VOCABULARY, Type, stock_on
from tests.support import assert_close, assert_same_bits, read_tensors, token_ids

IDS = token_ids(2, 9)
GREEDY = {"max_new_tokens": 14, "min_new_tokens": 14, "do_sample": False}


@pytest.fixture(params=["file", "tied_file"])
def either(request):
    return request.getfixturevalue(request.param)


@torch.no_grad()
def logits(model):
    return model(IDS).logits


def is_all_packed(model):
    matrices = (x for name, x in model.named_parameters() if x.ndim == 2 and "mlp.gate." not in name)
    return {matrix.dtype for matrix in matrices} == {torch.uint8}


@pytest.mark.parametrize(
    "options",
    [
        {"parts": 3},
        {"layout": "old", "tied": True, "mtp": False},
        {"layout": "ik", "fused": True},
        {"types": ("TQ2_0", "Q8_0", "F16", "BF16", "F32")},  # the first has no decoder of ours
        {"types": ("F16",)},
    ],
    ids=str,
)
def test_logits_match_stock(write, options):
    file = write(**options)
    model = file.load()
    assert type(model) is DeepseekV3ForCausalLM
    assert is_all_packed(model) == ("types" not in options)
    assert_close(logits(model), logits(stock_on(file.published)))


def test_the_default_dtype_is_that_of_plain_weights_or_else_bf16(write, file):
    assert file.load(dtype="auto").dtype == torch.bfloat16
    plain = write(types=("F16",)).load(dtype=None)
    assert plain.dtype == torch.float16
    assert all(parameter.requires_grad for parameter in plain.parameters())  # `kv_b_proj` too


def test_parameters_are_counted_as_in_stock(either):
    model, stock = either.load(), stock_on(either.published)
    for options in ({}, {"exclude_embeddings": True}):
        assert model.num_parameters(**options) == stock.num_parameters(**options)


def test_the_other_heads(either):
    expected = stock_on(either.published).model(IDS).last_hidden_state
    assert_close(either.load(AutoModel)(IDS).last_hidden_state, expected)
    classifier = either.load(AutoModelForSequenceClassification, num_labels=3, pad_token_id=1)
    assert_close(classifier(IDS).logits, classifier.score(expected[:, -1]))


def test_replayed_and_drafted_steps_give_stocks_tokens(either):
    model, expected = either.load(), stock_on(either.published).generate(IDS[:1], **GREEDY, eos_token_id=[1, 2])
    assert model.generate(IDS[:1], **GREEDY).tolist() == expected.tolist()
    assert model in captured._captures
    assert fingerprint(model) is not None
    assert model.generate(IDS[:1], **GREEDY, use_mtp=True).tolist() == expected.tolist()
    assert model.model.layers[2].embed_tokens.weight is model.model.embed_tokens.weight
    assert is_all_packed(model)


@pytest.mark.parametrize("tensor", ["token_embd", "blk.1.ffn_up_exps", "blk.0.attn_q_a"])
def test_a_type_that_only_the_host_decodes_is_never_captured(write, tensor):
    def to_ternary(stored):
        data, type = stored[f"{tensor}.weight"]
        stored[f"{tensor}.weight"] = gguf.quantize(gguf.dequantize(data, type), Type.TQ2_0), Type.TQ2_0

    assert fingerprint(write(types=("Q8_0",), mtp=False, edit=to_ternary).load()) is None


def test_a_lookup_is_replayed(file):
    table, ids = file.load().model.embed_tokens, torch.tensor([[3]])
    rows, replay = record(lambda: table(ids))
    ids.fill_(7)
    replay()
    assert torch.equal(rows[0, 0], file.published["model.embed_tokens.weight"][7])


def test_the_mtp_loss_is_that_of_the_dequantized_model(file):
    losses = []
    for model in (file.load(), file.load(quantization_config=GgufConfig(dequantize=True))):
        model.load_mtp()
        losses.append(model(IDS, labels=IDS, mtp_loss_weight=1.0, skip_logits=True).loss)
    assert all(parameter.is_floating_point() for parameter in model.parameters())
    assert_close(*losses)


def test_casts_and_copies_keep_codes_and_ties(either):
    model = either.load()
    changed = copy.deepcopy(model).double()
    assert is_all_packed(changed)
    assert (changed.lm_head.weight is changed.model.embed_tokens.weight) == model.config.tie_word_embeddings
    assert logits(changed).dtype == torch.float64
    assert_close(logits(changed), logits(model))


def test_a_plan_counts_packed_bytes_and_the_disk_changes_nothing(either):
    whole = either.load(dtype="auto")
    size = sum(whole.placement().sizes.values())
    planned = either.load(dtype="auto", max_memory={"cpu": size - 1}, context=0)
    assert set(planned.placement().usage) == {"cpu", "disk"}
    assert sum(planned._split.sizes.values()) == size
    assert_close(logits(planned), logits(whole))
    assert_close(logits(either.load(dtype="auto", device_map="disk")), logits(whole))


@pytest.mark.parametrize("wakes", [False, True])
@pytest.mark.parametrize("auto", [AutoModelForCausalLM, AutoModel])
def test_saving_writes_the_published_layout(either, tmp_path, wakes, auto):
    model = either.load(auto, dtype=torch.bfloat16)
    if wakes:
        model.load_mtp()
    model.save_pretrained(tmp_path)
    expected = {name: x if ".mlp.gate." in name else x.bfloat16() for name, x in either.published.items()}
    if auto is AutoModel:
        expected = {name.removeprefix("model."): x for name, x in expected.items() if name != "lm_head.weight"}
    assert_same_bits(read_tensors(tmp_path), {name: x.contiguous() for name, x in expected.items()})
    assert "quantization_config" not in (tmp_path / "config.json").read_text()


def test_it_can_be_quantized_anew_and_saved_so(file, tmp_path):
    model = file.load(quantization_config=Int4Config())
    model.save_pretrained(tmp_path)
    assert "model.layers.2.mlp.experts.0.up_proj.weight_packed" in read_tensors(tmp_path)
    assert_close(logits(AutoModelForCausalLM.from_pretrained(tmp_path)), logits(model))


@pytest.mark.parametrize("wakes", [False, True])
def test_resizing_makes_the_tables_plain(either, wakes):
    model = either.load()
    before = logits(model)
    if wakes:
        model.load_mtp()
    model.resize_token_embeddings(VOCABULARY)
    assert is_all_packed(model)
    model.resize_token_embeddings(VOCABULARY + 5, mean_resizing=False)
    assert_close(logits(model)[..., :VOCABULARY], before)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == model.config.tie_word_embeddings
    head = model.load_mtp()[0].shared_head.head.weight
    assert len(head) == VOCABULARY + 5
    assert torch.equal(head[:VOCABULARY], either.published["model.layers.2.shared_head.head.weight"])


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["kv_b_proj", "o_proj", "embed_tokens", "lm_head"]},
        {"target_modules": ["kv_b_proj"], "modules_to_save": ["embed_tokens", "lm_head"]},
    ],
    ids=["on tables", "copies of tables"],
)
def test_lora_trains_reloads_and_merges(file, tmp_path, settings):
    gradients = []
    for base in (file.load(quantization_config=GgufConfig(dequantize=True)), file.load()):
        torch.manual_seed(0)
        tuned = get_peft_model(base, LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM", **settings))
        tuned(IDS, labels=IDS, skip_logits=True).loss.backward()
        gradients.append({name: x.grad for name, x in tuned.named_parameters() if x.requires_grad})
    assert gradients[0].keys() == gradients[1].keys()
    for name, expected in gradients[0].items():
        assert_close(gradients[1][name], expected)

    torch.optim.SGD(tuned.parameters(), 0.1).step()
    expected = logits(tuned.eval())
    tuned.save_pretrained(tmp_path / "adapter")
    assert all(tensor.is_floating_point() for tensor in read_tensors(tmp_path / "adapter").values())
    assert_close(logits(PeftModel.from_pretrained(file.load(), tmp_path / "adapter")), expected)
    for auto in (AutoModelForCausalLM, DeepseekV3ForCausalLM):
        assert_close(logits(file._replace(folder=tmp_path / "adapter").load(auto)), expected)
    tuned.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert_close(logits(transformers.DeepseekV3ForCausalLM.from_pretrained(tmp_path / "merged")), expected)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_that_brings_its_plain_table_loads(file, tmp_path):
    base = file.load(quantization_config=GgufConfig(dequantize=True))
    base.lm_head.weight.data *= 2
    tuned = get_peft_model(base, LoraConfig(target_modules=["lm_head"], init_lora_weights=False))
    tuned.save_pretrained(tmp_path)
    assert_close(logits(PeftModel.from_pretrained(file.load(), tmp_path)), logits(tuned))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_on_tied_tables_merges_and_saves(tied_file, tmp_path):
    settings = LoraConfig(target_modules=["embed_tokens"], init_lora_weights=False, ensure_weight_tying=True)
    tuned = get_peft_model(tied_file.load(), settings)
    expected = logits(tuned)
    tuned.merge_and_unload().save_pretrained(tmp_path)
    assert_close(logits(AutoModelForCausalLM.from_pretrained(tmp_path)), expected)


def test_it_compiles_as_one_graph(tied_file):
    model = tied_file.load(num_hidden_layers=1, use_cache=False)
    assert_close(logits(torch.compile(model, backend="eager", fullgraph=True)), logits(model))


def test_trls_own_loss_is_stocks(file, tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    arguments = trl.SFTConfig(tmp_path, use_cpu=True, bf16=False, max_steps=1, save_strategy="no")
    trainer = trl.SFTTrainer(
        file.load(),
        arguments,
        train_dataset=datasets.Dataset.from_dict({"input_ids": IDS.tolist()}),
        processing_class=transformers.AutoTokenizer.from_pretrained(file.folder, gguf_file=file.name),
        peft_config=LoraConfig(target_modules=["o_proj"]),
    )
    assert trainer.model.get_input_embeddings().weight.dtype == torch.uint8
    assert_close(torch.tensor(trainer.train().training_loss), stock_on(file.published)(IDS, labels=IDS).loss)


@pytest.mark.parametrize(
    "settings", [{"target_modules": ["embed_tokens"], "use_dora": True}, {"trainable_token_indices": [3]}], ids=str
)
def test_what_would_compute_with_a_tables_codes_is_refused(file, settings):
    with pytest.raises(UnsupportedError, match="embed_tokens is quantized"):
        get_peft_model(file.load(), LoraConfig(**{"target_modules": ["o_proj"]} | settings))


@torch.no_grad()
def test_an_adapter_keeps_the_rows_of_added_tokens(file, tmp_path):
    def resized(seed):
        torch.manual_seed(seed)
        base = AutoModelForCausalLM.from_pretrained(file.folder, gguf_file=file.name, dtype=torch.float32)
        base.resize_token_embeddings(VOCABULARY + 8, mean_resizing=False)
        return base

    model = get_peft_model(resized(0), LoraConfig(r=2, target_modules=["o_proj"], init_lora_weights=False))
    model.save_pretrained(tmp_path)
    ids = torch.tensor([[5, VOCABULARY + 3, 7]])
    assert_close(PeftModel.from_pretrained(resized(1), tmp_path)(ids).logits, model(ids).logits)
