import os

import pytest
import torch
from modeling_deepseek_v3.conversion import convert, verify
from modeling_deepseek_v3.conversion.encoding import is_finite

from modeling_deepseek_v3 import UnsupportedError
from tests.support import dequantized, read_tensors, relative_error, write_checkpoint

EXPERT = "model.layers.1.mlp.experts.3.up_proj.weight"


def found(report):
    return {problem[:2] for problem in report.problems}


def test_a_sound_checkpoint_passes(fp8_folder):
    report = verify(fp8_folder, fp8_folder)
    assert report.ok and report.tensors == len(read_tensors(fp8_folder))
    assert report.compared == len(dequantized(read_tensors(fp8_folder))) and not report.differences


def test_every_kind_of_damage_is_listed_at_once(fp8_folder, tmp_path):
    def damage(tensors):
        del tensors["model.norm.weight"], tensors["model.layers.0.mlp.up_proj.weight_scale_inv"]
        tensors |= {"step": torch.tensor(3), "empty": torch.zeros(0, 2), "flags": torch.ones(2, dtype=torch.bool)}
        tensors["lm_head.weight"] = tensors["lm_head.weight"][:-1]
        tensors[EXPERT].view(torch.uint8)[-1, -1] = 0xFF
        tensors["model.layers.2.self_attn.o_proj.weight_scale_inv"][0, 0] = torch.inf
        tensors["model.layers.3.enorm.weight"][5] = torch.nan

    expected = {
        ("missing", "model.norm.weight"),
        ("missing", "model.layers.0.mlp.up_proj.weight_scale_inv"),
        *(("extra", name) for name in ("step", "empty", "flags")),
        ("misshapen", "lm_head.weight"),
        ("non-finite", EXPERT),
        ("non-finite", "model.layers.2.self_attn.o_proj.weight_scale_inv"),
        ("non-finite", "model.layers.3.enorm.weight"),
    }
    damaged = write_checkpoint(tmp_path, edit=damage)
    assert found(verify(damaged)) == found(verify(damaged, fp8_folder)) == expected
    assert {("non-finite", EXPERT), ("missing", "model.norm.weight")} <= found(verify(fp8_folder, damaged))


def test_each_fp8_code_is_judged_as_pytorch_judges_it():
    for code in torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).split(1):
        assert is_finite(code) == code.float().isfinite().item()


def test_broken_shards_are_listed_and_the_others_still_checked(fp8_folder, tmp_path):
    first, second, *others = sorted(convert(fp8_folder, tmp_path, shard_size="1MB").glob("*.safetensors"))
    intact = len(read_tensors(tmp_path))
    first.unlink()
    os.truncate(second, second.stat().st_size - 1)
    report = verify(tmp_path)
    assert others and 0 < report.tensors < intact
    assert {name for kind, name in found(report) if kind == "shard"} == {first.name, second.name}
    assert "truncated" in str(report) and len(str(report).splitlines()) < 20


def test_the_largest_errors_come_first_with_their_sizes(fp8_folder, bf16_folder, monkeypatch):
    monkeypatch.setattr("modeling_deepseek_v3.checkpoint.tensors._BAND_ELEMENTS", 1)
    ours, theirs = (dequantized(read_tensors(folder)) for folder in (fp8_folder, bf16_folder))
    errors = {name: error for name in ours if (error := relative_error(ours[name], theirs[name]))}
    report = verify(fp8_folder, bf16_folder)
    assert report.ok and {each.name: each.relative for each in report.differences} == pytest.approx(errors, rel=1e-5)
    worst = report.differences[0]
    assert worst.name == max(errors, key=errors.get) and worst.name in str(report)
    error = ours[worst.name] - theirs[worst.name]
    assert worst.largest == error.abs().max()
    assert worst.relative_rms == pytest.approx(float(error.norm() / theirs[worst.name].norm()), rel=1e-5)
    assert found(verify(fp8_folder, bf16_folder, tolerance=report.differences[1].relative)) == {("differs", worst.name)}


def test_tensors_that_cannot_be_compared_are_problems(fp8_folder, tmp_path):
    other = write_checkpoint(tmp_path, vocab_size=200, num_nextn_predict_layers=0)
    mtp = "model.layers.3.eh_proj.weight"
    assert {("extra", mtp), ("misshapen", "lm_head.weight")} <= found(verify(fp8_folder, other))
    assert ("missing", mtp) in found(verify(other, fp8_folder))


def test_a_tolerance_with_nothing_to_compare_is_refused(fp8_folder):
    with pytest.raises(UnsupportedError, match="needs --against"):
        verify(fp8_folder, tolerance=0)
