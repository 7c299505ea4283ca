"""The drafts themselves. A fault here never shows as wrong text, so they are checked against stock's decoder layer."""

import pytest
import torch
import torch.nn.functional as F
import transformers

from tests.support import TINY, assert_close, dequantized, read_tensors, token_ids


@pytest.fixture(scope="module")
def reference(fp8_folder):
    """(hidden states, next tokens) -> (hidden states, logits): the MTP layer as a stock model of one layer."""
    prefix = f"model.layers.{TINY['num_hidden_layers']}."
    tensors = dequantized(read_tensors(fp8_folder))
    own = {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
    embedding, enorm, hnorm, join = (
        own.pop(f"{name}.weight") for name in ("embed_tokens", "enorm", "hnorm", "eh_proj")
    )
    weights = {"model.norm.weight": own.pop("shared_head.norm.weight"), "model.embed_tokens.weight": embedding}
    weights["lm_head.weight"] = own.pop("shared_head.head.weight")
    weights |= {f"model.layers.0.{name}": tensor for name, tensor in own.items()}
    config = transformers.DeepseekV3Config(**TINY | {"num_hidden_layers": 1, "first_k_dense_replace": 0})
    block = transformers.DeepseekV3ForCausalLM.from_pretrained(None, config=config, state_dict=weights, dtype="float32")

    def run(hidden, next_ids):
        halves = [F.rms_norm(x, gain.shape, gain, 1e-6) for x, gain in [(embedding[next_ids], enorm), (hidden, hnorm)]]
        hidden = block.model(inputs_embeds=torch.cat(halves, -1) @ join.T).last_hidden_state
        return hidden, block.lm_head(hidden)

    return run


def drafted_logits(model, **arguments):
    """The sequences, and (B, drafts made, vocabulary). The MTP layer is random, so each pass gives one token."""
    logits = []
    model.load_mtp()[0].shared_head.head.register_forward_hook(lambda _, __, output: logits.append(output))
    sequences = model.generate(**arguments, use_mtp=True)
    assert model.draft_statistics.passes == model.draft_statistics.steps
    return sequences, torch.cat(logits, 1)


@pytest.mark.parametrize("arguments", [{}, {"prefill_chunk_size": 4}, {"cache_implementation": "static"}], ids=str)
@torch.no_grad()
def test_each_row_is_drafted_as_the_reference_drafts_it_alone(model, stock, reference, padded, arguments):
    sequences, logits = drafted_logits(model, **padded, **arguments, max_new_tokens=6, num_mtp_drafts=1)
    for sequence, mask, actual in zip(sequences, padded["attention_mask"], logits, strict=True):
        tokens = sequence[None, (mask == 0).sum() : -2]
        _, expected = reference(stock.model(tokens[:, :-1]).last_hidden_state, tokens[:, 1:])
        assert_close(actual, expected[0, -4:])


@torch.no_grad()
def test_later_drafts_continue_from_the_layers_own_state_and_leave_no_trace(model, stock, reference):
    sequences, logits = drafted_logits(model, input_ids=token_ids(1, 7), max_new_tokens=6, num_mtp_drafts=3)
    for length, actual in [(8, logits[0, :3]), (9, logits[0, 3:6])]:
        hidden, next_ids = stock.model(sequences[:, : length - 1]).last_hidden_state, sequences[:, 1:length]
        for draft in actual:
            own, expected = reference(hidden, next_ids)
            assert_close(draft, expected[0, -1])
            hidden = torch.cat([hidden, own[:, -1:]], 1)
            next_ids = torch.cat([next_ids, expected[:, -1:].argmax(-1)], 1)


def test_the_prompt_does_not_run_through_the_layers_experts(model):
    rows = []
    model.load_mtp()[0].mlp.register_forward_pre_hook(lambda _, inputs: rows.append(inputs[0].shape[1]))
    model.generate(token_ids(1, 20), max_new_tokens=4, use_mtp=True, num_mtp_drafts=1)
    assert set(rows) == {1}
