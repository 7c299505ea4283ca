"""`convert`, `verify` and `inspect` on a GGUF file."""

import pytest
import torch
from modeling_deepseek_v3.conversion import convert, inspect, verify
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from modeling_deepseek_v3 import CheckpointError, UnsupportedError
from tests.gguf_files.writing import BOS, END_OF_TURN, EOS, TEMPLATE, TEXT, original_tokenizer
from tests.support import assert_same_bits, read_tensors


def test_convert_writes_a_whole_checkpoint(file, tmp_path):
    out = convert(file.folder / file.name, tmp_path / "out")
    expected = {name: x if ".mlp.gate." in name else x.bfloat16() for name, x in file.published.items()}
    assert_same_bits(read_tensors(out), {name: x.contiguous() for name, x in expected.items()})
    assert AutoModelForCausalLM.from_pretrained(out).dtype == torch.bfloat16
    tokenizer = AutoTokenizer.from_pretrained(out)
    assert tokenizer.encode(TEXT) == [BOS, *original_tokenizer().encode(TEXT).ids]
    assert tokenizer.chat_template == TEMPLATE
    assert GenerationConfig.from_pretrained(out).eos_token_id == [EOS, END_OF_TURN]


@pytest.mark.parametrize(
    ("options", "tolerance"), [({"to": "fp8"}, 0.07), ({"to": "int4"}, 0.14), ({"model_parallel": 2}, 0.004)], ids=str
)
@pytest.mark.filterwarnings("ignore:DeepSeek's model.py")
def test_a_conversion_is_near_its_source_either_way_round(file, tmp_path, options, tolerance):
    source = file.folder / file.name
    out = convert(source, tmp_path / "out", **options)
    for pair in ((out, source), (source, out)):
        result = verify(*pair, tolerance=tolerance)
        assert (result.problems, result.compared) == ([], len(file.published))


def test_convert_goes_on_without_an_unknown_tokenizer(write, tmp_path):
    file = write(types=("Q8_0",), keys={"tokenizer.ggml.pre": "new-one"})
    with pytest.warns(UserWarning, match="no tokenizer.*new-one"):
        out = convert(file.folder / file.name, tmp_path / "out", layers=1, drop_mtp=True)
    assert not list(out.glob("tokenizer*"))
    assert "model.layers.1.input_layernorm.weight" not in read_tensors(out)


def test_verify_finds_a_scale_that_is_not_finite(write):
    def spoil(stored):
        stored["blk.1.ffn_up_exps.weight"][0][2, 5, :2] = 0xFF

    file = write(types=("Q8_0",), edit=spoil)
    problems = verify(file.folder / file.name).problems
    assert [problem[:2] for problem in problems] == [("non-finite", "model.layers.1.mlp.experts.2.up_proj.weight")]


def test_inspect_counts_the_files_bytes_and_plans_as_loading_does(write):
    sizes = {}
    file = write(edit=lambda stored: sizes.update({name: data.nbytes for name, (data, _) in stored.items()}))
    limits = {"max_memory": {"cpu": 300_000}, "context": 1}
    report = inspect(file.folder / file.name, **limits)
    assert report.stored_bytes["model"] + report.stored_bytes["mtp"] == sum(sizes.values())
    assert report.stored_bytes["head"] == sizes["output.weight"]
    assert "as stored" in str(report)
    assert report.placement.usage == file.load(dtype="auto", **limits)._split.usage


def test_what_a_file_decides_cannot_be_given(file, tmp_path):
    with pytest.raises(UnsupportedError, match="--set"):
        inspect(file.folder / file.name, overrides={"n_group": 1})
    with pytest.raises(UnsupportedError, match="--config"):
        verify(file.folder / file.name, config=tmp_path / "config.json")


def test_a_folder_of_gguf_files_is_refused_with_the_file_to_name(write, tmp_path):
    file = write(types=("Q8_0",), mtp=False, parts=2)
    refusal = {"expected_exception": CheckpointError, "match": f"name the file, such as {min(file.folder.iterdir())}"}
    for command in (verify, inspect, lambda source: convert(source, tmp_path / "out")):
        with pytest.raises(**refusal):
            command(file.folder)
    (file.folder / "config.json").write_text('{"model_type": "deepseek_v3"}')  # as many repositories have
    with pytest.raises(**refusal):
        verify(file.folder)


def test_the_folder_of_the_source_is_never_the_output(file):
    with pytest.raises(CheckpointError, match="never changed"):
        convert(file.folder / file.name, file.folder, overwrite=True)
