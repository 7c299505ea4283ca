"""A name that a library has lost gives one clear error on our model, and no other model notices."""

import copy
import importlib.metadata
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from peft import LoraConfig, PeftModel
from transformers import AutoModelForCausalLM, DistributedConfig, Trainer, TrainingArguments

import modeling_deepseek_v3
from modeling_deepseek_v3 import DeepseekV3Error, integrations
from modeling_deepseek_v3.integrations.patching import exists
from modeling_deepseek_v3.integrations.table import TABLE, TESTED, Patch
from tests.gguf_files.writing import write_gguf
from tests.integrations.renaming import renamed
from tests.support import token_ids
from tests.training.adapting import adapted, logits

trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")

IDS = token_ids(1, 6)
PATHS = [
    (feature, path, row.optional)
    for feature, rows in TABLE.items()
    for row in rows
    for path in (row.path, *getattr(row, "needs", ()))
]
# Python fixes a dunder's name. The others also name something else, which a rename throughout would take along.
SHARED_NAMES = ("__getitem__", "__init__", "from_pretrained", "lora_variants", "save_pretrained", "train", "update")


def name_in(path):
    return re.split("[:.]", path)[-1]


def load(folder, **kwargs):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **kwargs)


def build(case):
    torch.manual_seed(0)
    return logits(AutoModelForCausalLM.from_config(copy.deepcopy(case.model.config), dtype=torch.float32), IDS)


def generate(case, **kwargs):
    return case.model.generate(IDS, max_new_tokens=3, do_sample=False, **kwargs)


def generate_in_a_batch(case):
    config = transformers.GenerationConfig(max_new_tokens=2, do_sample=False, eos_token_id=-1)
    batching = transformers.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=16)
    (result,) = case.model.generate_batch(IDS.tolist(), config, batching, progress_bar=False).values()
    return torch.tensor(result.generated_tokens)


def adapt_save_and_merge(case):
    settings = {"target_modules": ["o_proj"], "modules_to_save": ["lm_head"]}
    tuned = adapted(adapted(copy.deepcopy(case.model), **settings), "other", **settings)
    tuned.save_pretrained(case.scratch)
    return logits(PeftModel.from_pretrained(copy.deepcopy(case.model), case.scratch).merge_and_unload(), IDS)


def train(case):
    arguments = TrainingArguments(case.scratch, use_cpu=True, max_steps=1, save_strategy="no", disable_tqdm=True)
    tuned = adapted(copy.deepcopy(case.model), target_modules=["o_proj"])
    trainer = Trainer(tuned, arguments, train_dataset=[{"input_ids": IDS[0], "labels": IDS[0]}])
    return torch.tensor(trainer.train().training_loss)


def load_by_trl(case):
    data = datasets.Dataset.from_dict({"input_ids": IDS.tolist()})
    arguments = trl.SFTConfig(case.scratch, use_cpu=True, bf16=False, loss_type="nll")
    adapter = LoraConfig(target_modules=["o_proj"])
    return logits(
        trl.SFTTrainer(str(case.folder), arguments, None, data, None, case.tokenizer, peft_config=adapter).model, IDS
    )


def load_gguf(case):
    name, _ = write_gguf(case.scratch, ("Q8_0",), keys={} if case.is_ours else {"general.architecture": "llama"})
    if case.is_ours:
        return logits(type(case.model).from_pretrained(case.scratch, gguf_file=name), IDS)
    return torch.tensor(transformers.AutoConfig.from_pretrained(case.scratch, gguf_file=name).vocab_size)


USES = {
    "modeling": build,
    "loading": lambda case: logits(load(case.folder), IDS),
    "GGUF": load_gguf,
    "placement": lambda case: logits(load(case.folder, device_map="cpu"), IDS),
    "generation": generate,
    "drafting": lambda case: generate(case, **{"use_mtp": True} if case.is_ours else {"prompt_lookup_num_tokens": 2}),
    "continuous batching": generate_in_a_batch,
    "distributed": lambda case: logits(load(case.folder, distributed_config=DistributedConfig()), IDS),
    "adapters": adapt_save_and_merge,
    "Trainer": train,
    "TRL": load_by_trl,
}


@pytest.fixture(scope="module", autouse=True)
def imported():
    """`renamed` reaches only what is imported."""
    for _, path, _ in PATHS:
        exists(path)


@pytest.fixture(scope="module")
def llama_folder(tmp_path_factory):
    config = transformers.LlamaConfig(
        vocab_size=211, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder := tmp_path_factory.mktemp("llama"))
    return folder


@pytest.mark.parametrize("path", sorted({path for _, path, _ in PATHS}))
def test_the_installed_libraries_have_every_name(path):
    assert exists(path)


@pytest.mark.parametrize(
    ("feature", "path", "optional"),
    [pytest.param(*row, id=f"{row[0]}-{name_in(row[1])}") for row in PATHS if name_in(row[1]) not in SHARED_NAMES],
)
def test_a_renamed_name_is_refused_or_not_missed(
    feature, path, optional, fp8_folder, llama_folder, tokenizer, tmp_path
):
    ours, other = (
        SimpleNamespace(folder=one, model=load(one), is_ours=one is fp8_folder, tokenizer=tokenizer, scratch=tmp_path)
        for one in (fp8_folder, llama_folder)
    )
    use, library = USES[feature], re.split("[:.]", path)[0]
    unaffected = [other, ours] if optional else [other]
    expected = [use(case) for case in unaffected]
    with renamed(name_in(path)):
        assert not exists(path)
        for case, result in zip(unaffected, expected, strict=True):
            assert torch.equal(use(case), result)
        if not optional:
            versions = f"{library} {importlib.metadata.version(library)}", f"{library}=={TESTED[library]}"
            with pytest.raises(DeepseekV3Error, match=f"{versions[0]}: .*{name_in(path)}.* {versions[1]}"):
                use(ours)


def test_a_name_that_one_of_our_files_imports_is_refused_alike(model, llama_folder, monkeypatch):
    for file in ("peft", "peft_targets"):
        monkeypatch.delitem(sys.modules, f"{integrations.__name__}.{file}", raising=False)
    monkeypatch.delattr("peft.utils.other.get_pattern_key")
    adapted(load(llama_folder))
    with pytest.raises(DeepseekV3Error, match=r"peft \d.*get_pattern_key.*peft=="):
        adapted(model)


def test_no_replacement_runs_for_another_model(llama_folder, tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(integrations, "_replacement", lambda feature, name: pytest.fail(f"{name} ran"))
    case = SimpleNamespace(folder=llama_folder, model=load(llama_folder), tokenizer=tokenizer, scratch=tmp_path)
    for use in (build, adapt_save_and_merge, train, load_by_trl):
        use(case)


def test_each_replacement_exists():
    for feature, rows in TABLE.items():
        assert all(integrations._replacement(feature, row.replacement) for row in rows if isinstance(row, Patch))


def test_each_private_method_of_theirs_that_we_override_is_listed():
    def owners(cls, name):
        return {base.__module__.partition(".")[0] for base in cls.__mro__ if name in vars(base)}

    integrations._replacement("adapters", "peft.inject")
    listed, package = {name_in(path) for _, path, _ in PATHS}, modeling_deepseek_v3.__name__
    modules = [module for name, module in sys.modules.items() if name.startswith(f"{package}.")]
    classes = {one for module in modules for one in vars(module).values() if isinstance(one, type)}
    overridden = {
        name
        for cls in classes
        if cls.__module__.startswith(package)
        for name in dir(cls)
        if re.match("_[a-z]", name) and callable(getattr(cls, name, None)) and not hasattr(torch.nn.Module, name)
        if package in owners(cls, name) and owners(cls, name) & TESTED.keys()
    }
    assert "_load_pretrained_model" in overridden and overridden <= listed


PROGRAM = """
import importlib.machinery, re, sys, torch

def get_code(loader, name, original=importlib.machinery.SourceFileLoader.get_code):
    if name.partition(".")[0] != "peft":
        return original(loader, name)
    return compile(re.sub(rf"\\b({sys.argv[3]})\\b", r"\\1_v2", loader.get_source(name)), loader.path, "exec")

importlib.machinery.SourceFileLoader.get_code = get_code

import modeling_deepseek_v3
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from transformers import AutoModelForCausalLM, Trainer
from trl import SFTTrainer

for folder in sys.argv[1:3]:
    try:
        model = get_peft_model(AutoModelForCausalLM.from_pretrained(folder), LoraConfig(target_modules=["o_proj"]))
        print(len(get_peft_model_state_dict(model)))
    except modeling_deepseek_v3.DeepseekV3Error as error:
        print(error)
"""
PEFTS_PRIVATE_NAMES = {name_in(path) for _, path, _ in PATHS if re.fullmatch(r"peft.*[:.]_\w+", path)}


@pytest.mark.parametrize(
    ("names", "outcome"),
    [
        ({"_filter_state_dict_for_adapter_name"}, "6"),
        ({"inject_adapter", *PEFTS_PRIVATE_NAMES}, r".*peft \d.*BaseTuner.inject_adapter is missing.*"),
    ],
    ids=["optional", "all"],
)
def test_a_peft_whose_sources_have_other_names(fp8_folder, llama_folder, names, outcome):
    command = [sys.executable, "-c", PROGRAM, llama_folder, fp8_folder, "|".join(names)]
    result = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert re.fullmatch(f"2\n{outcome}\n", result.stdout), result.stdout + result.stderr
