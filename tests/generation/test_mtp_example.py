import runpy
from pathlib import Path

from tests.support import assert_same_bits, read_tensors, write_checkpoint

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_example_trains_only_a_new_layer_and_drafts_with_it(tmp_path, tokenizer, monkeypatch, capsys):
    source, output = write_checkpoint(tmp_path / "source", num_nextn_predict_layers=0), tmp_path / "output"
    tokenizer.chat_template = "w5 w6 w7"  # every prompt is the same, so the one answer is soon learnt
    tokenizer.save_pretrained(source)
    monkeypatch.syspath_prepend(EXAMPLES)
    options = ["--prompts=1", "--tokens=6", "--epochs=15", f"--output={output}"]
    monkeypatch.setattr("sys.argv", ["mtp.py", str(source), *options])
    runpy.run_path(str(EXAMPLES / "mtp.py"), run_name="__main__")
    assert capsys.readouterr().out.endswith("12 of 12 drafts accepted, 6 of 6 answers as in plain decoding\n")
    before, after = read_tensors(source), read_tensors(output)
    assert_same_bits({name: after[name] for name in before}, before)
    assert "model.layers.3.eh_proj.weight" in after
