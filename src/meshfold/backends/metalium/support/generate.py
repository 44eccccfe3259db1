"""Generates text on a card with the model in this folder. Written by meshfold.

    python generate.py --prompt "The capital of France is" --tokens 32

It needs ttnn, and for text the package `tokenizers`. Several prompts run together, up to the batch that was planned.
"""

import argparse
import json
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import op  # type: ignore[import-not-found]
import ttnn

SETTINGS = json.loads((op.HERE / "generation.json").read_text())
(BATCH, VOCABULARY), PROMPT = op.TENSORS["logits"][0], op.TENSORS["prompt_ids"][0][1]


def generate(
    device: Any, weights: dict[str, Any], prompts: Sequence[Sequence[int]], tokens: int,
    temperature: float = 0.0, top_k: int = 0, seed: int = 0,
) -> Iterator[list[int]]:  # fmt: skip
    """The next token of each prompt, so many times. `weights` is what `op.load_weights` gives."""
    _check(prompts, tokens)

    def upload(name: str, values: Any) -> Any:
        return op.upload(name, np.broadcast_to(values, op.TENSORS[name][0]), device)

    # Only a step of decoding can be sampled from, so that takes each prompt's last token.
    ids, starts = np.zeros((BATCH, 1), int), np.zeros(BATCH, int)
    for slot, prompt in enumerate(prompts):
        known = prompt[: -1 if temperature else None]
        place = [upload("slot", slot)] if "slot" in op.TENSORS else []
        for start in range(0, len(known), PROMPT):
            part = op.upload("prompt_ids", [known[start : start + PROMPT]], device)
            likeliest, _ = op.prefill(part, upload("prompt_start", start), *place, **weights)
        ids[slot], starts[slot] = prompt[-1] if temperature else op.download(likeliest).item(), len(known)
    if not temperature:
        yield ids[: len(prompts), 0].tolist()
    chosen, random = upload("ids", ids), np.random.default_rng(seed % 2**63)
    sampling = [upload("temperature", temperature), upload("top_k", top_k or VOCABULARY)] if temperature else []
    for step in range(tokens if temperature else tokens - 1):
        chosen, logits = op.decode(chosen, upload("starts", starts + step), **weights)
        if temperature:
            seeds = upload("seed", random.integers(2**31, size=(BATCH, 1)))
            (chosen,) = op.sample(logits=logits, temperature=sampling[0], top_k=sampling[1], seed=seeds, **weights)
        yield op.download(chosen)[: len(prompts), 0].tolist()


def _check(prompts: Sequence[Sequence[int]], tokens: int) -> None:
    if not 1 <= len(prompts) <= BATCH:
        raise ValueError(f"there are {len(prompts)} prompts, and this was planned for 1 to {BATCH}.")
    for prompt in prompts:
        if not prompt or tokens < 1:
            raise ValueError(
                f"a prompt has {len(prompt)} tokens, and {tokens} more are asked for. Each must be 1 or more."
            )
        if not 0 <= min(prompt) <= max(prompt) < VOCABULARY:
            raise ValueError(f"a prompt has a token outside 0 to {VOCABULARY - 1}.")
        if len(prompt) + tokens - 1 > SETTINGS["context"]:
            raise ValueError(
                f"a prompt of {len(prompt)} tokens and {tokens} more would overfill the cache, which holds "
                f"{SETTINGS['context']}. Emit it with a larger context, or ask for fewer."
            )


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Generates text on a card.")
    parser.add_argument("--prompt", action="append", default=[], help="may be repeated")
    parser.add_argument("--ids", action="append", default=[], metavar="1,2,3", help="a prompt as token ids")
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--chat", action="store_true", help="make each prompt a user's turn")
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--top-k", type=int, default=0)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", type=int, default=0)
    parser.add_argument("--json", action="store_true", help="print one object for each prompt")
    options = parser.parse_args()
    if options.prompt and not (op.HERE / "tokenizer.json").exists():
        parser.error("this model has no tokenizer. Use --ids.")
    if options.chat and not SETTINGS["chat"]:
        parser.error("this model has no chat template.")
    if not (options.temperature >= 0 and options.top_k >= 0):
        parser.error("neither the temperature nor top-k may be negative.")
    return options


def _has_ended(answer: Sequence[int]) -> bool:
    return bool(answer) and answer[-1] in SETTINGS["last_tokens"]


def _answers(options: argparse.Namespace, device: Any) -> None:
    prompts, tokenizer = [], None
    if options.prompt:
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_file(str(op.HERE / "tokenizer.json"))
        texts = [text.join(SETTINGS["chat"]) if options.chat else text for text in options.prompt]
        prompts = [tokenizer.encode(text, add_special_tokens=not options.chat).ids for text in texts]
    prompts += [[int(token) for token in ids.split(",")] for ids in options.ids]

    def text_of(ids: list[int]) -> str:
        return str(tokenizer.decode(ids)) if tokenizer else " ".join(map(str, ids))

    weights, answers = op.load_weights(device), [list[int]() for _ in prompts]
    shown, times = "", []  # The first answer is shown as it grows.
    for chosen in generate(device, weights, prompts, options.tokens, options.temperature, options.top_k, options.seed):
        times.append(time.perf_counter())
        for answer, token in zip(answers, chosen, strict=True):
            if not _has_ended(answer):
                answer.append(token)
        text = text_of(answers[0]).rstrip("\N{REPLACEMENT CHARACTER}")  # A character may take several tokens.
        if not options.json:
            print(text[len(shown) :], end="", flush=True)
            shown = text
        if all(map(_has_ended, answers)):
            break
    rate = (len(times) - 1) / (times[-1] - times[0]) if times[1:] else 0.0
    for number, answer in enumerate(answers):
        figures = {"text": text_of(answer), "tokens": answer, "tokens_per_second": rate}
        print(json.dumps(figures) if options.json else text_of(answer)[0 if number else len(shown) :])


def main() -> int:
    options = _options()
    device = op.open_device(options.device)
    try:
        _answers(options, device)
    except ValueError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    finally:
        ttnn.close_device(device)
    return 0


if __name__ == "__main__":
    sys.exit(main())
