import json
import shutil
from fnmatch import fnmatch
from pathlib import Path

import huggingface_hub
import pytest
import torch
from modeling_deepseek_v3.conversion import cli

from modeling_deepseek_v3 import conversion
from tests.conversion.helpers import config_of, run_command
from tests.support import TINY, write_checkpoint


@pytest.fixture
def run(capsys):
    def run(*arguments):
        try:
            status = cli.run(list(map(str, arguments)))
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A stand-in for the hub, whose one repository is the returned folder."""
    repository, snapshot = tmp_path / "repository", tmp_path / "snapshot"
    snapshot.mkdir()

    def snapshot_download(repo_id, allow_patterns, tqdm_class):
        huggingface_hub.utils.validate_repo_id(repo_id)
        if repo_id != "owner/model":
            raise huggingface_hub.errors.LocalEntryNotFoundError("There is no such repository.\nCheck its name.")
        for path in tqdm_class(list(repository.iterdir())):
            if any(fnmatch(path.name, pattern) for pattern in allow_patterns):
                shutil.copy(path, snapshot)
        return str(snapshot)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    return repository


def test_convert_verify_and_inspect(run, fp8_folder, tmp_path):
    assert run("convert", fp8_folder, tmp_path, "--to", "bf16", "--shard-size", "2MB")[0] == 0
    status, output, _ = run("verify", tmp_path, "--against", fp8_folder, "--json")
    assert status == 0 and 0 < json.loads(output)["differences"][0]["relative"] < 2**-8
    status, output, _ = run("verify", tmp_path, "--against", fp8_folder, "--tolerance", "0")
    assert status == 1 and "above the tolerance" in output
    report = json.loads(run("inspect", tmp_path, "--set", "q_lora_rank=null", "--memory", "cpu=1GiB", "--json")[1])
    assert report["architecture"]["q_lora_rank"] == 0 and report["placement"]["cpu"]["limit"] == 2**30


def test_upcycle_gets_its_options(run, monkeypatch):
    calls = []
    monkeypatch.setattr(conversion, "upcycle", lambda **options: calls.append(options) or Path("b"))
    assert run("upcycle", "a", "b", "--experts", "4", "--dense-layers", "0") == (0, "Wrote b\n", "")
    assert calls == [{"source": "a", "out": "b", "experts": 4, "dense_layers": 0}]


@pytest.mark.parametrize("command", ["convert", "verify", "inspect"])
@pytest.mark.parametrize(
    ("config", "what"),
    [
        ('{"model_type": "qwen2"}', "a dense qwen2 model, as the R1-Distill"),
        ('{"model_type": "llama"}', "a dense llama model, as the R1-Distill"),
        (json.dumps(TINY | {"model_type": "deepseek_v32", "index_topk": 2048}), "DeepSeek-V3.2"),
        ('{"dim": 7168, "n_dense_layers": 3, "index_topk": 2048}', "DeepSeek-V3.2"),
        ('{"model_type": "a\\nb\\u001b[2J"}', "a a b\\x1b[2J model"),
        ("{}", "no model_type"),
        ("[]", "must hold a JSON object"),
        ("{", "not valid JSON"),
        (json.dumps(TINY | {"hidden_size": "wide"}), "hidden_size is 'wide'"),
        (json.dumps(TINY | {"quantization_config": "fp8"}), "quantization_config is 'fp8'"),
    ],
    ids=range(10),
)
def test_another_model_gets_one_line_and_no_output(run, tmp_path, command, config, what):
    (tmp_path / "config.json").write_text(config)
    status, output, errors = run(command, tmp_path, *([tmp_path / "out"] if command == "convert" else []))
    assert (status, output, errors.count("\n")) == (1, "", 1) and what in errors
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "arguments",
    [(), ("convert", "a"), ("inspect", "a", "--set", "x"), ("verify", "/no/such/folder"), ("inspect", "owner/other")],
)
def test_other_errors_are_one_line_too(run, hub, arguments):
    status, output, errors = run(*arguments)
    assert status != 0 and output == "" and errors.count("\n") == 1 and errors.startswith("deepseek-v3: error: ")


def test_names_from_a_file_cannot_steer_the_terminal(run, tmp_path):
    write_checkpoint(tmp_path, edit=lambda tensors: tensors.update({"\x1b[2J\nok": torch.ones(1)}))
    status, output, _ = run("verify", tmp_path)
    assert status == 1 and "extra: \\x1b[2J ok has no place" in output


def test_only_the_files_that_are_needed_are_downloaded(run, hub, fp8_folder, tmp_path):
    conversion.convert(fp8_folder, hub, shard_size="300KB")
    (hub / "LICENSE").write_text("MIT")
    assert run("inspect", "owner/model")[0] == 0
    assert [path.name for path in (tmp_path / "snapshot").iterdir()] == ["config.json"]
    assert run("convert", "owner/model", tmp_path / "out", "--layers", "1", "--drop-mtp")[0] == 0
    assert config_of(tmp_path / "out")["num_hidden_layers"] == 1 and (tmp_path / "out" / "LICENSE").exists()
    assert len(list((tmp_path / "snapshot").glob("*.safetensors"))) < len(list(hub.glob("*.safetensors"))) / 2


def test_help_and_inspect_import_no_pytorch(fp8_folder):
    for arguments in (["--help"], ["inspect", fp8_folder, "--memory", "0=1GB"]):
        assert run_command("sys.modules['torch'] = sys.modules['transformers'] = None", *arguments) == ""


def test_the_exit_is_quiet_where_triton_was_imported(fp8_folder):
    pytest.importorskip("triton")
    assert run_command("import triton", "inspect", fp8_folder) == ""


def test_a_conversion_imports_neither_transformers_nor_the_compiler(fp8_folder, tmp_path):
    setup = "sys.modules['transformers'] = sys.modules['torch._dynamo'] = None"
    run_command(setup, "convert", str(fp8_folder), str(tmp_path), "--to", "bf16")
    assert (tmp_path / "config.json").exists()
