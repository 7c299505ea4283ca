from tests.training.conftest import offline, tokenizer

__all__ = ["offline", "tokenizer"]
