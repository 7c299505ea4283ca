"""INT4 routed experts: what they cost in quality on trained Granite, and their speed, memory and scale."""

import argparse
import tempfile
import time
from pathlib import Path

import torch
from modeling_deepseek_v3.conversion import upcycle
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, pipeline

from benchmarks import inference, placement, shapes, training
from benchmarks.measure import GB, PeakAnonymousMemory, in_new_process, print_table
from benchmarks.upcycling import compare, predict, sample_texts
from modeling_deepseek_v3 import DeepseekV3ForCausalLM, Int4Config

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
TUNING_STEPS, TUNING_TOKENS = 24, 128


def granite(to: str) -> Path:
    folder = shapes.CHECKPOINTS / f"granite-{to}"
    return folder if (folder / "config.json").exists() else upcycle(GRANITE, folder, to=to)


@torch.no_grad()
def quality() -> None:
    """Beside rounding to nearest, with the scale that the compressed-tensors library gives a group."""
    texts = sample_texts(GRANITE)
    reference = list(predict(granite("bf16"), "float32", texts))
    rows = [("Ours", *compare(predict(granite("int4"), "float32", texts), reference, texts))]
    model = AutoModelForCausalLM.from_pretrained(granite("bf16"), dtype=torch.float32)
    for name, weight in model.named_parameters():
        if ".experts." in name:
            groups = weight.unflatten(1, (-1, 32))
            step = (groups.abs().amax(-1, keepdim=True) / 7.5).bfloat16().clamp_min(1e-30)
            groups.div_(step).round_().clamp_(-8, 7).mul_(step)
    rows.append(("To nearest", *compare((model(ids[None]).logits[0] for ids in texts), reference, texts)))
    print_table(("INT4 experts", "Logit error", "Perplexity", "KL"), rows)
    chat = pipeline("text-generation", granite("int4"))
    question = [{"role": "user", "content": "Why is the sky blue? Answer in one sentence."}]
    print(chat(question, max_new_tokens=40, do_sample=False)[0]["generated_text"][-1]["content"])


def tuning() -> None:
    """The loss on text that the steps do not see, before and after them."""
    pieces = torch.stack(sample_texts(GRANITE)).view(-1, TUNING_TOKENS)
    pieces = pieces[torch.randperm(len(pieces), generator=torch.Generator().manual_seed(0))]
    seen, unseen, rows = pieces[:TUNING_STEPS], pieces[TUNING_STEPS:], []
    for to in ("bf16", "int4"):
        model = AutoModelForCausalLM.from_pretrained(granite(to))
        torch.manual_seed(0)
        model = get_peft_model(model, LoraConfig(r=8, lora_alpha=32, task_type="CAUSAL_LM"))
        loss = torch.no_grad()(lambda model=model: f"{model.eval()(unseen, labels=unseen).loss:.3f}")
        before, optimizer = loss(), torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], 1e-4)
        for ids in seen[:, None]:
            model.train()(ids, labels=ids, use_cache=False).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        rows.append((to, before, loss()))
    print_table(("Base", "Loss before", "After"), rows)


def decode(folder: Path) -> tuple[str, ...]:
    model = AutoModelForCausalLM.from_pretrained(folder)
    share, step = inference.share_of_bandwidth(model), inference.step_seconds(model)
    return f"{1 / step:.1f}", share, f"{512 / inference.prefill_seconds(model, 512, repeats=3):.0f}"


def speed(shape: str = "lite") -> None:
    rows = []
    for name, folder in {"INT4": shapes.int4_checkpoint(shape), "FP8": shapes.checkpoint(shape)}.items():
        size = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
        _, peak = in_new_process(inference.first_token, folder, False)
        step, *_ = in_new_process(training.measure_step, DeepseekV3ForCausalLM, folder, 512, 3)
        rows.append(
            (name, *in_new_process(decode, folder), f"{512 / step:.0f}", f"{size / GB:.2f}", f"{peak / GB:.2f}")
        )
    print_table((shape, "Decode", "Bandwidth", "Prefill 512", "LoRA step", "File, GB", "Peak, GB"), rows)


def full() -> None:
    folder = shapes.int4_checkpoint("full-lite")
    size = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
    _, peak = in_new_process(inference.first_token, folder, False)
    step, training_peak, _ = in_new_process(training.measure_step, DeepseekV3ForCausalLM, folder, 512, 1)
    print(f"full-lite: {size / GB:.2f} GB of files, {peak / GB:.2f} GB at the peak of inference")
    print(f"A LoRA step takes {step:.1f} s and {training_peak / GB:.1f} GB")
    print("Decode, bandwidth, prefill 512:", *in_new_process(decode, folder), sep="  ")


def scale() -> None:
    """The files are holes, so this shows scale only."""
    with tempfile.TemporaryDirectory(dir=shapes.CHECKPOINTS) as folder:
        count = placement.write_sparse(
            Path(folder), placement.KIMI_K2 | {"quantization_config": Int4Config().to_dict()}, 62
        )
        with PeakAnonymousMemory() as loading:
            start = time.perf_counter()
            model = DeepseekV3ForCausalLM.from_pretrained(folder, device_map="auto")
            took = time.perf_counter() - start
    print(f"Kimi-K2: {count:,} tensors load in {took:.1f} s, with {loading.bytes / GB:.2f} GB of anonymous memory")
    print(model.placement())


if __name__ == "__main__":
    parts = {part.__name__: part for part in (quality, tuning, speed, full, scale)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    for name in parser.parse_args().parts:
        in_new_process(parts[name])  # so that no part's memory counts in another's
