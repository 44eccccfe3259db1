"""What `generate` does."""

import contextlib
import json
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from meshfold.cli.steering import settings_of
from meshfold.driver.compile import compile_source, open_source
from meshfold.driver.inputs import pairs, parse_input
from meshfold.driver.planner import Planner
from meshfold.errors import Error
from meshfold.report.progress import on_terminal


@dataclass(frozen=True)
class Flags:
    source: str
    target: str
    prompt: str
    tokens: int
    chat: bool
    temperature: float
    top_k: int
    seed: int
    tune: bool
    inputs: list[str] | None
    as_json: bool
    steering: Mapping[str, Any]


def generate(flags: Flags) -> None:
    if not flags.source.startswith("hf:"):
        raise Error(f"generate takes a language model. Name it as hf:{flags.source}.")
    planner = Planner(flags.target, replace(settings_of(flags.steering), tune=flags.tune), on_terminal)
    with on_terminal(f"opening {flags.source}"):
        source = open_source(flags.source)
    from meshfold.driver import language_model as lm

    assert isinstance(source, lm.HuggingFaceModel)
    sampling, tokenizer = lm.Sampling(flags.temperature, flags.top_k, flags.seed), source.checkpoint.tokenizer
    text = lm.as_chat(source.checkpoint, flags.prompt) if flags.chat else flags.prompt
    ids = tokenizer(text, add_special_tokens=not flags.chat).input_ids
    # A round capacity lets one compilation serve many requests.
    enough = max(lm.USUAL_CONTEXT, 1 << (len(ids) + flags.tokens - 2).bit_length())
    given = {name: parse_input(name, value) for name, value in pairs("-i", flags.inputs).items()}
    arguments = source.bind((), {"context": min(enough, source.most_positions), **given})
    lm.check_request(len(ids), flags.tokens, arguments["context"], sampling)
    with contextlib.redirect_stdout(sys.stderr):
        model = compile_source(source, arguments, planner)
    assert isinstance(model, lm.LanguageModel)

    tokens, times, shown = list[int](), list[float](), ""
    for token in model._generate(ids, flags.tokens, sampling):
        times.append(time.perf_counter())
        tokens.append(token)
        text = tokenizer.decode(tokens, skip_special_tokens=True)
        whole = text.rstrip("\N{REPLACEMENT CHARACTER}")  # A character may take several tokens.
        if not flags.as_json:
            print(whole[len(shown) :], end="", flush=True)
            shown = whole
    is_measured = planner.machine.is_native and len(tokens) > 1
    rate = (len(tokens) - 1) / (times[-1] - times[0]) if is_measured else 1 / model._seconds("decode")
    method = "measured" if is_measured else model.timing.method
    if flags.as_json:
        print(json.dumps({"text": text, "tokens": tokens, "tokens_per_second": rate, "method": method}))
    else:
        print(text[len(shown) :], flush=True)
        print(f"{len(tokens)} tokens, at {rate:,.1f} a second ({method})", file=sys.stderr)
