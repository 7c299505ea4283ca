"""The source is never changed, an output is never replaced unasked, and an interrupted run is continued."""

import errno
import json
import multiprocessing
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from hypothesis import given
from hypothesis import strategies as st
from modeling_deepseek_v3.conversion import convert, opening
from safetensors.torch import load_file

from modeling_deepseek_v3 import CheckpointError
from modeling_deepseek_v3.checkpoint.shards import Entry, ShardWriter
from modeling_deepseek_v3.checkpoint.tensors import TensorSpec
from tests.conversion.helpers import files_of
from tests.support import assert_same_bits, read_tensors, write_checkpoint

LATE = "model.layers.2.mlp.experts.5.up_proj.weight"
OPTIONS = {"to": "bf16", "shard_size": "2MB"}


@pytest.fixture(scope="module")
def finished(fp8_folder, tmp_path_factory):
    return files_of(convert(fp8_folder, tmp_path_factory.mktemp("finished"), **OPTIONS))


def on_read(monkeypatch, action):
    read = opening.Checkpoint.read
    monkeypatch.setattr(
        opening.Checkpoint, "read", lambda self, spec, rows: action(spec.name) or read(self, spec, rows)
    )


def interrupt(source, out, **options):
    def stop(name):
        if name == LATE:
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as monkeypatch, pytest.raises(KeyboardInterrupt):
        on_read(monkeypatch, stop)
        convert(source, out, **options)


def assert_looks_unfinished(out):
    assert [path.name for path in out.iterdir()] == [".unfinished"]


@given(st.lists(st.integers(1, 40), min_size=1, max_size=5), st.floats(0, 1))
def test_a_shard_cut_anywhere_is_finished(tmp_path_factory, lengths, cut):
    path = tmp_path_factory.mktemp("cut") / "shard.safetensors"
    tensors = {str(number): torch.arange(length) + number / 8 for number, length in enumerate(lengths)}
    entries = [
        Entry((TensorSpec(name, tuple(t.shape), "float32", "norm", "parameter"),), lambda t=t: t.split(7))
        for name, t in tensors.items()
    ]
    size = sum(ShardWriter(path, entries).write())
    os.truncate(path, int(cut * size))
    writer = ShardWriter(path, entries)
    assert writer.done + sum(writer.write()) == writer.size == size == path.stat().st_size
    assert_same_bits(load_file(path), tensors)


def test_a_shard_with_another_header_is_begun_again(tmp_path):
    for name in "ab":
        spec = TensorSpec(name, (2,), "float32", "norm", "parameter")
        list(ShardWriter(tmp_path / "shard", [Entry((spec,), lambda: [torch.ones(2)])]).write())
    assert list(load_file(tmp_path / "shard")) == ["b"]


def test_the_callers_threads_are_given_back(fp8_folder, tmp_path):
    before = torch.get_num_threads()
    convert(fp8_folder, tmp_path, **OPTIONS)
    with ThreadPoolExecutor() as pool:
        assert pool.submit(torch.get_num_threads).result() == before


def killed(source, out):
    on_read(pytest.MonkeyPatch(), lambda name: name == LATE and os.kill(os.getpid(), signal.SIGKILL))
    convert(source, out, **OPTIONS)


def test_a_killed_run_is_continued(fp8_folder, tmp_path, finished, monkeypatch):
    process = multiprocessing.get_context("spawn").Process(target=killed, args=(fp8_folder, tmp_path))
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    assert_looks_unfinished(tmp_path)
    read = []
    on_read(monkeypatch, read.append)
    assert files_of(convert(fp8_folder, tmp_path, **OPTIONS)) == finished
    assert LATE in read and LATE.replace(".5.", ".2.") not in read


def test_a_disk_that_fills_up_loses_nothing(fp8_folder, tmp_path, finished):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_001, limits[1]))  # fails a write half-way, as a full disk does
    try:
        with pytest.raises(OSError) as failure:
            convert(fp8_folder, tmp_path, **OPTIONS)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert failure.value.errno == errno.EFBIG
    assert_looks_unfinished(tmp_path)
    assert files_of(convert(fp8_folder, tmp_path, **OPTIONS)) == finished


def test_free_space_is_checked_first_for_what_is_left_to_write(fp8_folder, tmp_path, finished, monkeypatch):
    size, usage = sum(map(len, finished.values())), shutil.disk_usage(tmp_path)
    interrupt(fp8_folder, tmp_path / "begun", **OPTIONS)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=1000))
    for name in ("new", "begun"):
        with pytest.raises(CheckpointError, match=r"needs \S+B, but its disk has 1\.00kB free"):
            convert(fp8_folder, tmp_path / name, **OPTIONS)
    assert not (tmp_path / "new").exists()
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=size - 500_000))
    assert files_of(convert(fp8_folder, tmp_path / "begun", **OPTIONS)) == finished


def test_other_options_start_afresh(fp8_folder, tmp_path, finished):
    interrupt(fp8_folder, tmp_path, **OPTIONS | {"to": "fp16"})
    assert files_of(convert(fp8_folder, tmp_path, **OPTIONS)) == finished


def test_a_changed_source_starts_afresh(tmp_path, finished):
    interrupt(write_checkpoint(tmp_path / "source", seed=1), tmp_path / "out", **OPTIONS)
    assert files_of(convert(write_checkpoint(tmp_path / "source"), tmp_path / "out", **OPTIONS)) == finished


def test_a_run_stopped_while_its_files_move_in_is_finished(fp8_folder, tmp_path, finished, monkeypatch):
    replace = Path.replace
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Path, "replace", lambda self, target: 1 / 0 if "00002" in self.name else replace(self, target))
        convert(fp8_folder, tmp_path, **OPTIONS)
    assert not (tmp_path / "model.safetensors.index.json").exists()
    assert files_of(convert(fp8_folder, tmp_path, **OPTIONS)) == finished


def test_an_output_is_replaced_only_when_asked_and_only_when_complete(fp8_folder, tmp_path, finished):
    out = write_checkpoint(tmp_path, seed=1)
    (out / "chat_template.jinja").write_text("of the old model")
    (out / "LICENSE").write_text("mine")
    before = files_of(out)
    interrupt(fp8_folder, out, overwrite=True, **OPTIONS)
    with pytest.raises(CheckpointError, match="--overwrite"):
        convert(fp8_folder, out, **OPTIONS)
    assert before.items() <= files_of(out).items()
    assert files_of(convert(fp8_folder, out, overwrite=True, **OPTIONS)) == finished | {Path("LICENSE"): b"mine"}


def test_two_runs_cannot_share_an_output(fp8_folder, tmp_path):
    (tmp_path / ".unfinished").mkdir()
    with FileLock(tmp_path / ".unfinished" / "lock"), pytest.raises(CheckpointError, match="another run"):
        convert(fp8_folder, tmp_path)


def test_a_snapshot_of_links_in_a_path_with_spaces_is_read_and_never_changed(tmp_path):
    blobs, snapshot = write_checkpoint(tmp_path / "the blobs"), tmp_path / "a snapshot [1]"
    (blobs / "LICENSE").write_text("MIT")
    snapshot.mkdir()
    for blob in blobs.iterdir():
        (snapshot / blob.name).symlink_to(Path("..", blobs.name, blob.name))
    (tmp_path / "alias").symlink_to(snapshot)
    before = files_of(blobs)
    out = convert(snapshot, tmp_path / "the output")
    assert_same_bits(read_tensors(out), read_tensors(blobs))
    assert not any(path.is_symlink() for path in out.iterdir())
    for own in (snapshot, blobs, tmp_path / "alias"):
        with pytest.raises(CheckpointError, match="never changed"):
            convert(snapshot, own, to="bf16", overwrite=True)
    assert files_of(blobs) == files_of(snapshot) == before


@pytest.mark.parametrize("absolute", [False, True])
def test_an_index_that_points_outside_its_folder_is_refused(tmp_path, absolute):
    source = write_checkpoint(tmp_path / "source")
    shard, index = min(source.glob("*.safetensors")), source / "model.safetensors.index.json"
    moved = shard.rename(tmp_path / shard.name)
    index.write_text(
        index.read_text().replace(f'"{shard.name}"', json.dumps(str(moved) if absolute else f"../{shard.name}"))
    )
    with pytest.raises(CheckpointError, match="points outside its folder"):
        convert(source, tmp_path / "out")


def test_overwriting_keeps_weights_that_are_not_the_checkpoints(fp8_folder, tmp_path, finished):
    others = {Path(name): b"mine" for name in ("model_backup.safetensors", "model.fp16-00001-of-00002.safetensors")}
    for name, contents in (others | {"model.safetensors": b"old", "model0-mp1.safetensors": b"old"}).items():
        (tmp_path / name).write_bytes(contents)
    assert files_of(convert(fp8_folder, tmp_path, overwrite=True, **OPTIONS)) == finished | others


def test_a_folder_with_an_adapter_is_no_output(fp8_folder, tmp_path):
    """Transformers would add that adapter to the new weights, even if it is merged into them."""
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(CheckpointError, match="holds an adapter"):
        convert(fp8_folder, tmp_path, overwrite=True)
