"""Train on a text file under DualPipeV, with the balance loss and the bias update.

    torchrun --nproc-per-node 2 examples/dualpipe.py MODEL TEXT OUT

The model needs at least two layers for each rank. FP8 weights are expanded, since they cannot be trained.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.pipelining import ScheduleDualPipeV
from transformers import AutoModelForCausalLM, AutoTokenizer, DistributedConfig, FineGrainedFP8Config

from modeling_deepseek_v3 import ExpertLoad, update_router_bias

BALANCE_LOSS_WEIGHT = 1e-4


def train(model, tokens: torch.Tensor, steps: int, length: int, learning_rate: float) -> list[float]:
    """Returns the loss of each step on rank 0, which holds the first stage and the last."""

    def loss_of(outputs: tuple[torch.Tensor, torch.Tensor], labels: torch.Tensor) -> torch.Tensor:
        logits, balance_loss = outputs
        return model.loss_function(logits, labels, model.config.vocab_size) + BALANCE_LOSS_WEIGHT * balance_loss.sum()

    microbatches = 4 * dist.get_world_size()  # of one sequence each
    stages = model.train().pipeline_stages(batch=1, length=length)
    schedule = ScheduleDualPipeV(stages, microbatches, loss_of)
    counters = {stage.submod: ExpertLoad(stage.submod) for stage in stages}
    optimizer = torch.optim.AdamW(model.parameters(), learning_rate)
    windows, history = tokens.unfold(0, length, 1), []

    for step in range(steps):
        if dist.get_rank() == 0:
            batch, losses = windows[torch.randint(len(windows), [microbatches])].to(model.device), []
            schedule.step(batch, target=batch, losses=losses, return_outputs=False)
            history.append(torch.stack(losses).mean().item())
            print(f"step {step + 1}: loss {history[-1]:.4f}", flush=True)
        else:
            schedule.step()
        optimizer.step()
        optimizer.zero_grad()
        for stage, counter in counters.items():
            update_router_bias(stage, counter.take())
    return history


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--learning-rate", type=float, default=1e-5)
    args = parser.parse_args()
    if (ranks := int(os.environ.get("WORLD_SIZE", 1))) < 2:
        parser.error("start at least two ranks with torchrun")

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokens = tokenizer(args.text.read_text("utf-8-sig"), return_tensors="pt").input_ids[0]
    if len(tokens) < args.length:
        parser.error(f"{args.text} has {len(tokens)} tokens, fewer than --length")
    model = AutoModelForCausalLM.from_pretrained(
        args.model,
        dtype=torch.float32,
        quantization_config=FineGrainedFP8Config(dequantize=True),
        distributed_config=DistributedConfig(pp_size=ranks),
    )
    train(model, tokens, args.steps, args.length, args.learning_rate)
    model.save_pretrained(args.out)
    if dist.get_rank() == 0:
        tokenizer.save_pretrained(args.out)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
