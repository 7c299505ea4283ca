"""The two training examples, at toy size."""

import json
import re
import runpy
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support import read_tensors, write_checkpoint

EXAMPLES = Path(__file__).parents[2] / "examples"
CHAT = json.dumps({"messages": [{"role": "user", "content": "w5"}, {"role": "assistant", "content": "w7 w8 w9"}]})


@pytest.fixture
def run(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.syspath_prepend(EXAMPLES)
        monkeypatch.setattr("sys.argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_fine_tuning_teaches_the_answer(run, tokenizer, tmp_path):
    source, chats = write_checkpoint(tmp_path / "source", eos_token_id=0), tmp_path / "chats.jsonl"
    tokenizer.chat_template = "w4 {{ messages[0].content }} w6"
    tokenizer.save_pretrained(source)
    chats.write_bytes(f"\ufeff{CHAT}\r\n\r\n{CHAT}\r\n".encode())
    printed = run("fine_tune.py", source, "--chats", chats, "--question=w5", "--output", tmp_path / "adapter")
    assert "\nAfter: w7 w8 w9\n" in printed and "\nBefore: w7" not in printed
    assert any(".experts.0.up_proj.lora_B" in name for name in read_tensors(tmp_path / "adapter"))


def test_a_bad_chat_is_refused_by_its_line(run, tmp_path):
    (chats := tmp_path / "chats.jsonl").write_text(f"{CHAT}\n{CHAT.replace('assistant', 'user')}\n")
    with pytest.raises(SystemExit, match=r"line 2.*assistant"):
        run("fine_tune.py", tmp_path, "--chats", chats)


def test_training_from_scratch_learns_and_moves_only_one_runs_biases(run, tmp_path):
    (text := tmp_path / "text").write_text("to and fro " * 12)
    rows = re.findall(
        r"^ +\d+ +([\d.]+) +([\d.]+)", run("train_from_scratch.py", text, "--steps=5", "--output", tmp_path), re.M
    )
    losses = torch.tensor([list(map(float, row)) for row in rows]).view(2, 5, 2)  # run, step, (next token, MTP)
    assert (losses[:, -1] < losses[:, 0] - 0.5).all()
    for name, has_moved in [("with-bias-update", True), ("without", False)]:
        (mtp,) = AutoModelForCausalLM.from_pretrained(tmp_path / name).load_mtp()
        assert mtp.mlp.gate.e_score_correction_bias.any() == has_moved
