from typing import NamedTuple

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.gguf_files.writing import write_gguf


class Written(NamedTuple):
    folder: object
    name: str
    published: dict

    def load(self, auto=AutoModelForCausalLM, **options):
        return auto.from_pretrained(self.folder, gguf_file=self.name, **{"dtype": torch.float32} | options)


@pytest.fixture
def write(tmp_path):
    return lambda **options: Written(tmp_path / "gguf", *write_gguf(tmp_path / "gguf", **options))


@pytest.fixture(scope="session")
def file(tmp_path_factory):
    """In three parts, with every type that has a decoder of ours."""
    folder = tmp_path_factory.mktemp("gguf")
    return Written(folder, *write_gguf(folder, parts=3))


@pytest.fixture(scope="session")
def tied_file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tied")
    return Written(folder, *write_gguf(folder, tied=True))
