"""Fine-tune an FP8 checkpoint with LoRA on a chat file, and show an answer before and after.

Each line of the file is {"messages": [{"role": "user", "content": ...}, {"role": "assistant", "content": ...}]}.
The default file is model-written, about an observatory that does not exist.
"""

import argparse
import json
import sys
from pathlib import Path

from demo_model import demo_model
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Trainer,
    TrainingArguments,
    set_seed,
)

from modeling_deepseek_v3 import DeepseekV3Error  # the import is what makes the Auto classes use this package

CHATS = Path(__file__).parent / "data" / "observatory.jsonl"


def read_chats(path: Path) -> list[list[dict]]:
    chats = []
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        if not line.strip():
            continue
        try:
            *asked, answer = messages = json.loads(line)["messages"]
            if not asked or answer["role"] != "assistant" or not all(isinstance(m["content"], str) for m in messages):
                raise ValueError("a chat must be text, and end with the assistant's answer to a prompt")
        except (ValueError, KeyError, TypeError) as error:
            sys.exit(f"error: {path}, line {number}: {error!r}")
        chats.append(messages)
    return chats or sys.exit(f"error: {path} holds no chat")


def tokenized(tokenizer, messages: list[dict]) -> dict[str, list[int]]:
    """Only the last answer is learned."""
    prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True)["input_ids"]
    answer = [*tokenizer.encode(messages[-1]["content"], add_special_tokens=False), tokenizer.eos_token_id]
    return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}


def reply(model, tokenizer, question: str) -> str:
    chat = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(model.device)
    output = model.eval().generate(**prompt, max_new_tokens=60, do_sample=False, use_cache=True)
    return tokenizer.decode(output[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint", nargs="?", help="a folder or a hub id (default: the demo model)")
    parser.add_argument("--chats", type=Path, default=CHATS)
    parser.add_argument("--question", default="At what time does the observatory open?")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--output", default="checkpoints/adapter", help="where the adapter is saved")
    arguments = parser.parse_args()

    try:
        chats = read_chats(arguments.chats)
        checkpoint = arguments.checkpoint or demo_model()
        model = AutoModelForCausalLM.from_pretrained(checkpoint, device_map="auto")
        tokenizer = AutoTokenizer.from_pretrained(checkpoint)
    except (DeepseekV3Error, OSError) as error:
        sys.exit(f"error: {error}")
    before = reply(model, tokenizer, arguments.question)

    set_seed(0)
    model = get_peft_model(model, LoraConfig(r=8, lora_alpha=16, task_type="CAUSAL_LM"))
    model.print_trainable_parameters()
    settings = TrainingArguments(
        arguments.output,
        num_train_epochs=arguments.epochs,
        per_device_train_batch_size=4,
        learning_rate=1e-3,
        logging_steps=10,
        save_strategy="no",
        use_cpu=model.device.type == "cpu",
    )
    examples = [tokenized(tokenizer, chat) for chat in chats]
    Trainer(model, settings, DataCollatorForSeq2Seq(tokenizer), examples).train()
    model.save_pretrained(arguments.output)

    print(f"\n> {arguments.question}\n\nBefore: {before}\n\nAfter: {reply(model, tokenizer, arguments.question)}")
    print(f"\nThe adapter is in {arguments.output}.")


if __name__ == "__main__":
    main()
