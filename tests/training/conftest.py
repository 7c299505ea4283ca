import pytest


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    """TRL's trainers report their use to the hub, and peft looks there for a base model's config."""
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
