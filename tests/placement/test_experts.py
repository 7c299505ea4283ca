"""Experts on disk are read from the original files, and only when chosen. On one device, a layer is one graph."""

import mmap
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from modeling_deepseek_v3 import ops
from modeling_deepseek_v3.layers import experts as experts_module
from modeling_deepseek_v3.layers import read_ahead as reading
from modeling_deepseek_v3.ops import recording
from tests.placement.splits import EXPERTS, IDS, ON_DISK, load
from tests.support import assert_close

X = torch.randn(2, 160, generator=torch.Generator().manual_seed(0))
INDICES, GATES = torch.tensor([[6, 1], [1, 3]]), torch.ones(2, 2)

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def mapped_file(tensor):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(address, 16) for address in line.split()[0].split("-"))
        if start <= tensor.data_ptr() < end:
            return Path("".join(line.split(maxsplit=5)[5:]))
    raise AssertionError("not mapped")


@linux_only
def test_disk_holds_no_copy_even_for_another_dtype(bf16_folder, tmp_path):
    placed = load(bf16_folder, device_map=ON_DISK, offload_folder=tmp_path)
    assert {mapped_file(tensor).parent for tensor in placed.get_submodule(EXPERTS).parameters()} == {bf16_folder}
    assert not list(tmp_path.iterdir())
    assert_close(*(m.get_submodule(EXPERTS)(X, INDICES, GATES) for m in (placed, load(bf16_folder))), 1e-5)


@pytest.mark.parametrize("training", [False, True])
def test_only_the_chosen_experts_are_read_ahead(fp8_folder, monkeypatch, training):
    read = []
    monkeypatch.setattr(experts_module, "read_ahead", read.extend)
    experts = load(fp8_folder, device_map=ON_DISK).get_submodule(EXPERTS).train(training)
    experts[6].register_forward_hook(lambda *_: None)
    experts(X, INDICES, GATES)
    assert list(map(id, read)) == [id(weight) for index in (1, 3, 6) for weight in experts[index].parameters()]


@linux_only
def test_read_ahead_reads_what_is_absent_and_only_that(tmp_path, monkeypatch):
    path, size = tmp_path / "weights", 2**23
    path.write_bytes(bytes(size))
    with path.open("rb") as file:
        whole = torch.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY), dtype=torch.bfloat16)
    _, pagemap = reading._tools(0)
    submitted = []
    readers = SimpleNamespace(submit=lambda read, tensor: submitted.append(read(tensor)))
    monkeypatch.setattr(reading, "_tools", lambda _: (readers, pagemap))
    pages = whole.split(mmap.PAGESIZE // 2)
    assert not any(reading._is_present(page, pagemap) for page in pages)
    reading.read_ahead([whole.view(-1, 512)])
    assert all(reading._is_present(page, pagemap) for page in pages)
    reading.read_ahead([whole])
    assert len(submitted) == 1


def test_an_expert_of_another_process_adds_nothing(model):
    experts = model.get_submodule(EXPERTS)
    expected = experts(X, INDICES, GATES * (INDICES != 1))
    experts._modules["1"] = None
    assert_close(experts(X, INDICES, GATES), expected, 1e-6)


def test_one_device_needs_no_look_at_the_choice(model, monkeypatch):
    """A meta tensor has no values, so this raises if the host reads one."""
    offered = []
    monkeypatch.setattr(ops, "experts", lambda x, indices, gates, weights: offered.append(list(weights)) or x)
    model.get_submodule(EXPERTS).to("meta")(X.to("meta"), INDICES.to("meta"), GATES.to("meta"))
    assert offered == [list(range(8))]


def test_a_layer_compiles_to_one_graph(model, monkeypatch):
    monkeypatch.setattr(ops, "experts", lambda x, indices, gates, weights: x * len(weights))
    compiled = torch.compile(model.get_submodule(EXPERTS), fullgraph=True, backend="eager")
    assert torch.equal(compiled(X, INDICES, GATES), X * 8)


def test_generate_replays_a_model_that_is_partly_on_disk(fp8_folder, model):
    placed, arguments = load(fp8_folder, device_map=ON_DISK), {"input_ids": IDS, "max_new_tokens": 16}
    with mock.patch.object(recording.Recording, "replay", autospec=True, side_effect=recording.Recording.replay) as spy:
        tokens = placed.generate(**arguments)
    assert spy.called
    assert torch.equal(tokens, model.generate(**arguments, disable_compile=True))


def test_in_training_an_expert_without_tokens_has_a_gradient_of_zeros(bf16_folder):
    experts = load(bf16_folder).get_submodule(EXPERTS).train()
    for hooked in experts[:2]:
        hooked.register_forward_hook(lambda *_: None)
    experts(X, INDICES, GATES).sum().backward()
    assert [index for index, expert in enumerate(experts) if expert.up_proj.weight.grad.any()] == [1, 3, 6]


@torch.no_grad()
def test_a_replayed_step_reads_its_own_experts_ahead(fp8_folder, monkeypatch):
    experts, indices, read = load(fp8_folder, device_map=ON_DISK).get_submodule(EXPERTS), INDICES.clone(), []
    output, replay = recording.record(lambda: experts(X, indices, GATES))
    monkeypatch.setattr(experts_module, "read_ahead", read.extend)
    indices.copy_(torch.tensor([[0, 7], [7, 0]]))
    replay()
    assert list(map(id, read)) == [id(weight) for index in (0, 7) for weight in experts[index].parameters()]
    assert torch.equal(output, experts(X, indices, GATES))
