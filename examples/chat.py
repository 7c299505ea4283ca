"""Answer a question through `pipeline`, and report the speed. Takes any DeepSeek-V3 checkpoint."""

import argparse
import sys
import time

from demo_model import demo_model
from transformers import TextStreamer, pipeline

from modeling_deepseek_v3 import DeepseekV3Error  # the import is what makes `pipeline` use this package


class TimedStreamer(TextStreamer):
    """Prints the answer as it comes, and notes when each token came."""

    def __init__(self, tokenizer) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.times: list[float] = []

    def put(self, value) -> None:
        if not self.next_tokens_are_prompt:
            self.times.append(time.perf_counter())
        super().put(value)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", nargs="?", help="a folder or a hub id (default: the demo model)")
    parser.add_argument("--prompt", default="Explain in a few sentences why leaves change color in autumn.")
    parser.add_argument("--max-new-tokens", type=int, default=200)
    arguments = parser.parse_args()

    try:
        generator = pipeline("text-generation", arguments.checkpoint or demo_model(), device_map="auto")
    except (DeepseekV3Error, OSError) as error:
        sys.exit(f"error: {error}")
    is_chat_model = generator.tokenizer.chat_template is not None
    prompt = [{"role": "user", "content": arguments.prompt}] if is_chat_model else arguments.prompt

    print("Warming up. The first run on a machine compiles the kernels.")
    generator(prompt, max_new_tokens=2, do_sample=False)
    print(f"\n> {arguments.prompt}\n")
    streamer = TimedStreamer(generator.tokenizer)
    start = time.perf_counter()
    generator(prompt, max_new_tokens=arguments.max_new_tokens, do_sample=False, streamer=streamer)

    first, *later = streamer.times
    speed = f", then {len(later) / (later[-1] - first):.1f} tokens a second" if later else ""
    print(f"\n{len(streamer.times)} tokens on {generator.model.device}: the first in {first - start:.2f} s{speed}")


if __name__ == "__main__":
    main()
