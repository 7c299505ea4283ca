"""Wherever a save or a conversion stops, its folder is the old checkpoint, the new one, or refused until finished."""

import errno
import json
import os
import resource
import shutil
import sys
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from huggingface_hub import HfApi, ModelCard
from modeling_deepseek_v3.conversion import convert, finish, verify
from peft import LoraConfig
from transformers import AutoModelForCausalLM

from modeling_deepseek_v3 import CheckpointError, UnsupportedError
from modeling_deepseek_v3.loading import saving
from tests.conversion.helpers import files_of
from tests.support import assert_same_bits, read_tensors, write_checkpoint

load = AutoModelForCausalLM.from_pretrained
SMALL = {"num_hidden_layers": 1, "num_nextn_predict_layers": 0, "fp8": False}
SHARDED, SINGLE = "300KB", "5GB"
CHANGES = {"os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.truncate", "shutil.copyfile"}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """Two checkpoints of the same shapes. A mixture of their shards, or of one's config and the other's, would load."""
    return [write_checkpoint(tmp_path_factory.mktemp("source"), seed=n, rope_theta=1000 + n, **SMALL) for n in range(2)]


def checkpoint_files(folder):
    return {path: data for path, data in files_of(folder).items() if path.parts[0] != ".unfinished"}


def is_killed(write, operation):
    """Whether `write`, in a process of its own, got as far as that change to a file, and so died before it."""
    if pid := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert status in (0, 9)
        return status == 9
    done = count()

    def die(event, arguments):
        is_change = event in CHANGES or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))
        if is_change and next(done) == operation:
            os._exit(9)

    try:
        torch.set_num_threads(1)  # the parent's pool does not survive a fork
        sys.addaudithook(die)
        write()
        os._exit(0)
    finally:
        os._exit(1)


def assert_no_reader_loads(folder):
    for read in (load, verify, lambda source: convert(source, folder.with_name("converted"))):
        with pytest.raises(CheckpointError, match="deepseek-v3 finish"):
            read(folder)


def kill_at_each_operation(write, start, tmp_path, recover):
    """Returns the states that the kills left, in order."""
    expected, old, states = tmp_path / "expected", checkpoint_files(start), []
    write(shutil.copytree(start, expected))
    new = files_of(expected)
    assert old != new
    for operation in count():
        folder = shutil.copytree(start, tmp_path / str(operation))
        if not is_killed(lambda folder=folder: write(folder), operation):
            break
        found = checkpoint_files(folder)
        if (folder / ".unfinished/journal.json").exists():
            states.append("refused")
            assert_no_reader_loads(folder)
            weights = {path: data for path, data in found.items() if path.suffix == ".safetensors"}
            assert weights.items() <= old.items() or weights.items() <= new.items()
            if found not in (old, new):
                with pytest.raises(OSError):
                    transformers.DeepseekV3ForCausalLM.from_pretrained(folder)
            recover(folder)
        else:
            states.append("new" if found == new else "old")
            assert found in (old, new)
            write(folder)
        assert files_of(folder) == new
    assert files_of(folder) == new
    return list(dict.fromkeys(states))


@pytest.mark.parametrize(("before", "after"), [(SHARDED, SHARDED), (SINGLE, SHARDED), (SHARDED, SINGLE)])
def test_a_save_is_killed_at_each_file_operation(sources, tmp_path, before, after):
    load(sources[0]).save_pretrained(tmp_path / "start", max_shard_size=before)
    model = load(sources[1])

    def save(folder):
        model.save_pretrained(folder, max_shard_size=after)

    assert kill_at_each_operation(save, tmp_path / "start", tmp_path, finish) == ["old", "refused", "new"]


@pytest.mark.parametrize("recovery", ["finish", "the same command"])
def test_a_conversion_is_killed_at_each_file_operation(sources, tmp_path, recovery):
    start = convert(sources[0], tmp_path / "start", shard_size=SHARDED)

    def run(folder, overwrite=True):
        convert(sources[1], folder, shard_size=SHARDED, overwrite=overwrite)

    recover = finish if recovery == "finish" else lambda folder: run(folder, overwrite=False)
    assert kill_at_each_operation(run, start, tmp_path, recover) == ["old", "refused", "new"]


def stop_moving(monkeypatch, error, times):
    replace, errors = os.replace, [error] * times

    def flaky(source, target):
        if "00003" in str(source) and errors:
            raise errors.pop()
        replace(source, target)

    monkeypatch.setattr(os, "replace", flaky)


def test_ctrl_c_while_files_move_in_leaves_the_new_checkpoint(sources, tmp_path, monkeypatch):
    load(sources[0]).save_pretrained(tmp_path, max_shard_size=SHARDED)
    stop_moving(monkeypatch, KeyboardInterrupt, times=1)
    with pytest.raises(KeyboardInterrupt):
        load(sources[1]).save_pretrained(tmp_path, max_shard_size=SHARDED)
    assert_same_bits(load(tmp_path).state_dict(), read_tensors(sources[1]))
    assert not (tmp_path / ".unfinished").exists()


def test_a_later_save_replaces_one_that_was_stopped(sources, tmp_path, monkeypatch):
    folder = tmp_path / "out"
    stop_moving(monkeypatch, KeyboardInterrupt, times=2)
    with pytest.raises(KeyboardInterrupt):
        load(sources[1]).save_pretrained(folder, max_shard_size=SHARDED)
    assert_no_reader_loads(folder)
    load(sources[0]).save_pretrained(folder)
    assert_same_bits(read_tensors(folder), read_tensors(sources[0]))


def test_every_file_is_synced_before_the_first_old_one_goes(sources, tmp_path, monkeypatch):
    load(sources[0]).save_pretrained(tmp_path)
    synced, fsync, unlink = [], os.fsync, os.unlink
    monkeypatch.setattr(os, "fsync", lambda file: (synced.append(os.fstat(file).st_ino), fsync(file)))
    monkeypatch.setattr(os, "unlink", lambda *args, **kwargs: (synced.append("unlink"), unlink(*args, **kwargs)))
    load(sources[1]).save_pretrained(tmp_path, max_shard_size=SHARDED)
    assert {path.stat().st_ino for path in (tmp_path, *tmp_path.iterdir())} <= set(synced[: synced.index("unlink")])


def test_a_disk_that_fills_up_leaves_the_folder_as_it_was(sources, tmp_path):
    model, folder = load(sources[1]), shutil.copytree(sources[0], tmp_path / "out")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_001, limits[1]))  # fails a write half-way, as a full disk does
    try:
        with pytest.raises(OSError) as failure:
            model.save_pretrained(folder)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert failure.value.errno == errno.EFBIG
    assert files_of(folder) == files_of(sources[0])


REFUSALS = {
    "holds an adapter": lambda model, folder, patch: (folder / "adapter_config.json").write_text("{}"),
    "its disk has": lambda model, folder, patch: patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=9)),
    "norm.weight cannot be saved": lambda model, folder, patch: model.model.norm.to("meta"),
    "temperature": lambda model, folder, patch: setattr(model.generation_config, "temperature", 0.5),
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_a_refused_save_changes_nothing(sources, tmp_path, monkeypatch, cause):
    model, folder = load(sources[1]), shutil.copytree(sources[0], tmp_path / "out")
    REFUSALS[cause](model, folder, monkeypatch)
    before = files_of(folder)
    monkeypatch.setattr("modeling_deepseek_v3.checkpoint.folder.write_shards", lambda *_: pytest.fail("it wrote"))
    with pytest.raises((CheckpointError, UnsupportedError, ValueError), match=cause):
        model.save_pretrained(folder)
    assert files_of(folder) == before


@pytest.mark.parametrize("side", ["old", "new"])
def test_a_journal_cannot_reach_outside_its_folder(tmp_path, side):
    (tmp_path / "neighbour").write_text("mine")
    (tmp_path / "out/.unfinished").mkdir(parents=True)
    journal = {"old": [], "new": [], "job": None} | {side: ["../neighbour"]}
    (tmp_path / "out/.unfinished/journal.json").write_text(json.dumps(journal))
    with pytest.raises(CheckpointError, match="outside its folder"):
        finish(tmp_path / "out")
    assert (tmp_path / "neighbour").read_text() == "mine"


@pytest.fixture
def hub(monkeypatch):
    """Stands in for the hub: `commits` gets the files of each upload, unless `is_down`."""
    state = SimpleNamespace(commits=[], is_down=False)

    def create_commit(_, repository, operations, **options):
        if state.is_down:
            raise ConnectionError("the upload failed")
        state.commits.append({Path(one.path_in_repo): Path(one.path_or_fileobj).read_bytes() for one in operations})

    monkeypatch.setattr(HfApi, "create_repo", lambda _, name, **options: SimpleNamespace(repo_id=f"owner/{name}"))
    monkeypatch.setattr(HfApi, "create_commit", create_commit)
    monkeypatch.setattr(saving, "create_and_tag_model_card", lambda *_, **__: ModelCard("---\ntags: []\n---\n"))
    return state


@pytest.mark.parametrize("has_adapter", [False, True])
def test_an_upload_takes_the_saved_files_and_its_failure_keeps_them(sources, tmp_path, hub, has_adapter):
    model = load(sources[0])
    if has_adapter:
        model.add_adapter(LoraConfig(target_modules=["o_proj"]))
    (tmp_path / "sent").mkdir()
    (tmp_path / "sent/private.txt").write_text("stays here")
    model.save_pretrained(tmp_path / "sent", push_to_hub=True)
    hub.is_down = True
    with pytest.raises(ConnectionError):
        model.save_pretrained(tmp_path / "kept", push_to_hub=True)
    assert hub.commits == [files_of(tmp_path / "kept")]
    assert_same_bits(load(tmp_path / "kept").state_dict(), model.state_dict())
