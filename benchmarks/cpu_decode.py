"""SmolLM2-135M on this computer, beside llama.cpp with weights of the same width, and PyTorch for the prompt.

    python benchmarks/cpu_decode.py [--threads N ...] [--bits 16 8 4]

Needs `pip install llama-cpp-python gguf`, which builds llama.cpp for this processor. Decoding is of 64 tokens from an
empty cache, and prefill of 128. The contenders take turns, and each counts its best: llama.cpp with flash attention or
without, and in either type of 16 bits. Every weight of a product has the width.
"""

import argparse
import itertools
import os
import tempfile
import time
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
import torch
import transformers
from stopwatch import best_times, keep_freed_memory, wait_for_quiet
from subjects import set_up
from tables import heading, this_computer
from threadpoolctl import threadpool_limits

import meshfold as mf

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT, TOKENS, TURNS = 128, 64, 2
OURS = {32: "f32", 16: "bf16", 8: "int8", 4: "int4"}
THEIRS = {32: ["F32"], 16: ["F16", "BF16"], 8: ["Q8_0"], 4: ["Q4_0"]}


def write_gguf(model: transformers.PreTrainedModel, kind: str, path: Path) -> None:
    """For timing only: it has no vocabulary, and its heads are not permuted as llama.cpp's rotation wants."""
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("no_vocab")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        dtype = gguf.GGMLQuantizationType[kind if weight.ndim == 2 else "F32"]
        writer.add_tensor(names.get_name(name, (".weight",)), gguf.quantize(weight.numpy(), dtype), raw_dtype=dtype)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def llama_rates(path: Path, threads: int, flash: bool) -> np.ndarray:
    """Tokens a second, of prefill and of decoding."""
    model = llama_cpp.Llama(
        str(path), n_ctx=512, n_threads=threads, n_threads_batch=threads, flash_attn=flash, verbose=False
    )

    def seconds(*batches: list[int]) -> float:
        model.reset()
        start = time.perf_counter()
        for batch in batches:
            model.eval(batch)
        return time.perf_counter() - start

    wait_for_quiet()
    prefill, decode = (min(seconds(*call) for _ in range(2)) for call in ([list(range(PROMPT))], [[1]] * TOKENS))
    return np.array([PROMPT / prefill, TOKENS / decode])


def our_rates(model: mf.Compiled, ids: list[int]) -> np.ndarray:
    def seconds(prompt: list[int], tokens: int) -> float:
        start = time.perf_counter()
        assert len(model(prompt, tokens)) == tokens
        return time.perf_counter() - start

    wait_for_quiet()
    prefill, first, whole = (
        min(seconds(*call) for _ in range(2)) for call in ((ids, 1), (ids[:1], 1), (ids[:1], 1 + TOKENS))
    )
    return np.array([PROMPT / prefill, TOKENS / (whole - first)])


def memory_rate(threads: int) -> float:
    """Bytes a second: the best of a few ways to read a gibibyte."""
    x = torch.ones(1 << 16, 1 << 12)
    total = mf.compile("matmul", x, x[:1].T.contiguous(), target="cpu", set={"chip.array.shape": [threads, 1]})
    ways = [
        (torch.sum, [x]),
        (torch.mv, [x, x[0]]),
        (np.dot, [x.numpy(), x[0].numpy()]),
        (total, [x, x[:1].T.contiguous()]),
    ]
    return x.nbytes / min(best_times(ways))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--threads", type=int, nargs="+", default=sorted({1, len(os.sched_getaffinity(0))}))
    parser.add_argument("--bits", type=int, nargs="+", choices=OURS, default=[16, 8, 4])
    flags = parser.parse_args()
    set_up()
    keep_freed_memory()
    reference = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    ids = list(range(1000, 1000 + PROMPT))
    print(f"Measured on {this_computer()}, beside llama-cpp-python {llama_cpp.__version__}.\n")
    heading(
        "Threads",
        "Bits",
        "Decode",
        "llama.cpp",
        "Ratio",
        "Of the memory's rate",
        "Prefill",
        "llama.cpp",
        "PyTorch",
        "Ratio",
    )
    with tempfile.TemporaryDirectory() as folder:
        for kind in (kind for bits in flags.bits for kind in THEIRS[bits]):
            write_gguf(reference, kind, Path(folder, kind))
        for threads in flags.threads:
            torch.set_num_threads(threads)
            with threadpool_limits(threads):
                bandwidth = memory_rate(threads)
            (eager,) = best_times([(lambda x: reference(x, logits_to_keep=1), [torch.tensor([ids])])])
            for bits in flags.bits:
                settings = {"set": {"chip.array.shape": [threads, 1]}, "storage": {"weights": OURS[bits]}}
                model = mf.compile(f"hf:{MODEL}", target="cpu", prompt=PROMPT, **settings)
                ours = theirs = np.zeros(2)
                for _ in range(TURNS):
                    ours = np.maximum(ours, our_rates(model, ids))
                    for kind, flash in itertools.product(THEIRS[bits], (False, True)):
                        theirs = np.maximum(theirs, llama_rates(Path(folder, kind), threads, flash))
                share = ours[1] * reference.num_parameters() * bits / 8 / bandwidth
                print(
                    f"| {threads} | {bits} | {ours[1]:.0f} | {theirs[1]:.0f} | {ours[1] / theirs[1]:.2f} "
                    f"| {share:.0%} of {bandwidth / 1e9:.0f} GB/s | {ours[0]:.0f} | {theirs[0]:.0f} "
                    f"| {PROMPT / eager:.0f} | {ours[0] / max(theirs[0], PROMPT / eager):.2f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
