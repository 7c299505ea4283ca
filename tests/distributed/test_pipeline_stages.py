import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, PeftModel, get_peft_model
from torch.distributed.pipelining import ScheduleDualPipeV

from examples import dualpipe
from modeling_deepseek_v3 import UnsupportedError
from modeling_deepseek_v3.training.load import ExpertLoad
from tests.distributed.ranks import assert_gradients_match, load, on_ranks, whole_gradients
from tests.support import assert_close, token_ids, write_checkpoint

BALANCE_WEIGHT = 0.1


@pytest.fixture(scope="module")
def deep_folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("deep"), fp8=False, num_hidden_layers=8)


def assert_step_like(model, whole):
    microbatches = 2 * dist.get_world_size()
    rows = token_ids(microbatches, 6)
    mask = torch.ones_like(rows)
    mask[:, :2] = 0
    labels = rows.masked_fill(mask.roll(1, 1) * mask == 0, -100)
    with ExpertLoad(whole.train()) as counter:
        expected = whole(rows, attention_mask=mask, labels=labels, balance_loss_weight=BALANCE_WEIGHT)
        expected_load = [counts // dist.get_world_size() for counts in counter.take().values()]
    expected.loss.backward()

    def loss_of(outputs, targets):
        logits, balance = outputs
        return model.loss_function(logits, targets, model.config.vocab_size) + BALANCE_WEIGHT * balance.sum()

    stages, losses = model.train().pipeline_stages(1, 6), []
    counters = [ExpertLoad(stage.submod) for stage in stages]
    schedule = ScheduleDualPipeV(stages, microbatches, loss_of)
    if dist.get_rank() == 0:
        logits, _ = schedule.step(rows, target=labels, losses=losses, attention_mask=mask)
        assert_close(logits[:, 2:], expected.logits[:, 2:])
        assert_close(torch.stack(losses).mean(), expected.loss)
    else:
        schedule.step(attention_mask=mask)
    assert_gradients_match(whole_gradients(model), whole)

    own_layers = [index for index, layer in enumerate(model.get_decoder().layers) if layer is not None and index > 0]
    load_of_stages = [counts for counter in counters for counts in counter.take().values()]
    assert torch.equal(torch.stack(load_of_stages), torch.stack([expected_load[index - 1] for index in own_layers]))


@on_ranks(2, 4)
def test_a_dualpipe_step_equals_that_of_one_process(deep_folder):
    model = load(deep_folder, "pipeline")
    assert len(list(model.model.layers.children())) == 8 // dist.get_world_size()
    assert_step_like(model, load(deep_folder))


@on_ranks(2)
def test_lora_under_dualpipe(deep_folder, tmp_path):
    config = LoraConfig(r=4, target_modules=["o_proj", "up_proj"], init_lora_weights=False)
    get_peft_model(load(deep_folder, "pipeline", num_hidden_layers=4), config).save_pretrained(tmp_path)
    bases = (load(deep_folder, how, num_hidden_layers=4) for how in ("pipeline", None))
    assert_step_like(*(PeftModel.from_pretrained(base, tmp_path, is_trainable=True) for base in bases))


@on_ranks(2)
def test_what_needs_the_whole_model_is_refused(deep_folder):
    model = load(deep_folder, "pipeline")
    for call in (lambda: model(token_ids(1, 4)), lambda: model.generate(token_ids(1, 4)), model.load_mtp):
        with pytest.raises(UnsupportedError, match="pp_size"):
            call()
    with pytest.raises(UnsupportedError, match="tie_word_embeddings"):
        load(deep_folder, "pipeline", tie_word_embeddings=True)


@on_ranks(2)
def test_the_example_learns_and_saves(deep_folder, tmp_path):
    model = load(deep_folder, "pipeline", num_hidden_layers=4)
    text = token_ids(1, 8)
    history = dualpipe.train(model, text[0], steps=2, length=8, learning_rate=1e-3)
    model.save_pretrained(tmp_path)
    if dist.get_rank() == 0:
        before, after = load(deep_folder, num_hidden_layers=4), load(tmp_path)
        assert history[0] == pytest.approx(before(text, labels=text).loss.item(), rel=1e-3)
        assert after(text, labels=text).loss < history[1] < history[0]
        biases = [[layer.mlp.gate.e_score_correction_bias for layer in one.model.layers[1:]] for one in (before, after)]
        assert not any(map(torch.equal, *biases))
