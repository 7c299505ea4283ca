"""Add an MTP layer to the demo model, train it with the trunk frozen, and draft with it on prompts it has not seen.

The layer learns from the model's own answers, since those are what it must guess. A few minutes on two cores give it
some tens of thousands of tokens, where DeepSeek's layer saw trillions. The prompts are model-written.
"""

import argparse
import random
import time

import torch
from demo_model import demo_model
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer, get_cosine_schedule_with_warmup

import modeling_deepseek_v3  # noqa: F401
from modeling_deepseek_v3.training.losses import IGNORED, mtp_loss, next_tokens

FORMS = [
    "Explain {} to a child.",
    "Write a short paragraph about {}.",
    "What should I know about {}?",
    "Why do people care about {}?",
    "List three facts about {}.",
    "Give me advice on learning about {}.",
    "Tell a short story that involves {}.",
    "What is the history of {}?",
]
TOPICS = """volcanoes, chess, electricity, the Moon, gardening, democracy, jazz, vaccines, bicycles, the Internet,
whales, inflation, poetry, earthquakes, coffee, the Roman Empire, photography, sleep, algebra, rivers, airplanes,
recycling, football, bacteria, libraries, the weather, painting, robots, farming, languages, gravity, money, trains,
forests, friendship, databases, deserts, the heart, cinema, maps, exercise, dinosaurs, the law, cooking, stars,
schools, bridges, insects"""
HELD_OUT = [
    "How does a refrigerator work?",
    "Describe life in a medieval castle.",
    "Write an email that invites a colleague to lunch.",
    "What causes the tides?",
    "Suggest a plan for a weekend in Paris.",
    "Compare cats and dogs as pets.",
]
ANSWERS_AT_ONCE = 128
BATCH = 4


def encode(tokenizer, prompts: list[str]):
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    return tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")


@torch.no_grad()
def answer(model, tokenizer, prompts: list[str], tokens: int) -> list[tuple[torch.Tensor, ...]]:
    """Batches of the arguments of `mtp_loss`. The trunk is frozen, so its hidden states are computed once."""
    inputs = encode(tokenizer, prompts).to(model.device)
    length = inputs.input_ids.shape[1]
    ids = model.generate(**inputs, max_new_tokens=tokens, do_sample=False)
    mask = torch.cat([inputs.attention_mask, ids[:, length:] != model.generation_config.pad_token_id], 1)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    hidden = model.model(ids, mask, positions, use_cache=False).last_hidden_state
    labels = ids.masked_fill(mask == 0, IGNORED)
    labels[:, : length + 1] = IGNORED  # drafts begin at an answer's second token
    return list(zip(*(each.split(BATCH) for each in (hidden, ids, next_tokens(labels), mask, positions)), strict=True))


def train(model, batches: list[tuple[torch.Tensor, ...]], epochs: int) -> None:
    model.requires_grad_(False)
    layer = model.add_mtp()
    layer.shared_head.norm.load_state_dict(model.model.norm.state_dict())  # the head expects this scale
    optimizer = torch.optim.AdamW([each for each in layer.parameters() if each.requires_grad], lr=2e-3, fused=True)
    schedule = get_cosine_schedule_with_warmup(optimizer, 10, epochs * len(batches))
    for batch in (bar := tqdm([each for _ in range(epochs) for each in random.sample(batches, len(batches))], "Train")):
        loss = mtp_loss(model.model, *batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        bar.set_postfix(loss=f"{loss.item():.2f}", refresh=False)


def report(model, tokenizer, tokens: int) -> None:
    """The modes take turns on each prompt, so that they meet the same machine."""
    modes = {"plain": {}, "use_mtp=True": {"use_mtp": True}, "num_mtp_drafts=1": {"use_mtp": True, "num_mtp_drafts": 1}}
    runs = {name: [] for name in modes}
    for prompt in [HELD_OUT[0], *HELD_OUT]:  # the first turn warms up
        inputs = encode(tokenizer, [prompt]).to(model.device)
        for name, arguments in modes.items():
            start = time.perf_counter()
            output = model.generate(**inputs, **arguments, max_new_tokens=tokens, do_sample=False)
            new = output[0, inputs.input_ids.shape[1] :].tolist()
            runs[name].append((new, time.perf_counter() - start, model.draft_statistics))
    for name, (_, *timed) in runs.items():
        answers, seconds, drafts = zip(*timed, strict=True)
        line = f"{name:17} {sum(map(len, answers)) / sum(seconds):6.1f} tokens a second"
        if modes[name]:
            accepted, checked = sum(each.accepted for each in drafts), sum(each.checked for each in drafts)
            same = sum(new == plain for new, (plain, *_) in zip(answers, runs["plain"][1:], strict=True))
            line += f", {accepted} of {checked} drafts accepted, {same} of {len(answers)} answers as in plain decoding"
        print(line)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", nargs="?", help="a chat model (default: the demo model)")
    parser.add_argument("--prompts", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=96, help="in each answer")
    parser.add_argument("--epochs", type=int, default=3, help="0 measures the checkpoint's own MTP layer")
    parser.add_argument("--output", help="a folder to save the model in, with its new layer")
    arguments = parser.parse_args()

    random.seed(0)
    torch.manual_seed(0)
    checkpoint = arguments.checkpoint or demo_model()
    model = AutoModelForCausalLM.from_pretrained(checkpoint, device_map="auto")
    tokenizer = AutoTokenizer.from_pretrained(checkpoint, padding_side="left")
    if arguments.epochs:
        prompts = [form.format(" ".join(topic.split())) for form in FORMS for topic in TOPICS.split(",")]
        prompts = random.sample(prompts, len(prompts))[: arguments.prompts]
        batches = []
        for first in tqdm(range(0, len(prompts), ANSWERS_AT_ONCE), "Answer"):
            batches += answer(model, tokenizer, prompts[first : first + ANSWERS_AT_ONCE], arguments.tokens)
        train(model, batches, arguments.epochs)
    if arguments.output:
        model.save_pretrained(arguments.output)
        tokenizer.save_pretrained(arguments.output)
    report(model, tokenizer, arguments.tokens)


if __name__ == "__main__":
    main()
