"""`hf:` sources, on small models with random weights, against transformers' own `generate`."""

import json
import sys
import warnings

import pytest
from support.stages import TWO_BY_TWO

import meshfold as mf

torch, hf = pytest.importorskip("torch"), pytest.importorskip("transformers")
from support.hugging_face import DECODERS, greedy, saved_decoder  # noqa: E402

CPU = {"target": "cpu", "tune": False}
PROMPTS = [[5], [7, 250, 3, 99, 41], list(range(100, 121))]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return folder, saved_decoder("llama", folder)


@pytest.mark.slow
@pytest.mark.parametrize("name", DECODERS)
def test_greedy_tokens_are_those_of_transformers(name, tmp_path):
    model = saved_decoder(name, tmp_path / name)
    compiled = mf.compile(f"hf:{tmp_path / name}", prompt=8, context=40, **CPU)
    for ids in PROMPTS:
        assert compiled(ids, tokens=12) == greedy(model, ids, 12)


@pytest.mark.slow
@pytest.mark.thorough
def test_on_the_simulator_with_a_batch(tmp_path):
    model = saved_decoder("mixtral", tmp_path)
    compiled = mf.compile(f"hf:{tmp_path}", batch=2, prompt=8, context=40, dtype="f32", **TWO_BY_TWO)
    assert compiled(PROMPTS[1], tokens=3) == greedy(model, PROMPTS[1], 3)
    assert compiled._obstacles == []


@pytest.mark.slow
def test_a_saved_model_generates_the_same(llama, tmp_path):
    folder, model = llama
    mf.compile(f"hf:{folder}", prompt=8, context=40, **CPU).save(tmp_path / "llama.safetensors")
    assert mf.load(tmp_path / "llama.safetensors")(PROMPTS[1], tokens=12) == greedy(model, PROMPTS[1], 12)


@pytest.mark.slow
def test_generate(llama, call):
    (folder, model), tokenizer = llama, hf.AutoTokenizer.from_pretrained(llama[0])

    def generated(*flags):
        status, output, complaints = call(
            "generate", f"hf:{folder}", "-t", "cpu", "--prompt", "Hé", "--tokens", 9, *flags
        )
        assert status == 0, complaints
        return json.loads(output) if "--json" in flags else output

    plain, expected = generated("--json"), greedy(model, tokenizer("Hé").input_ids, 9)
    assert (plain["tokens"], plain["text"]) == (expected, tokenizer.decode(expected))
    assert plain["tokens_per_second"] > 0
    assert generated() == plain["text"] + "\n"
    assert generated("--json", "--chat")["tokens"] == greedy(model, tokenizer("<Hé>").input_ids, 9)
    assert generated("--json", "--temperature", 5, "--top-k", 1)["tokens"] == expected
    first, again, other = (generated("--json", "--temperature", 1, "--seed", seed)["tokens"] for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.slow
@pytest.mark.thorough
def test_a_configuration_alone_plans(call, tmp_path):
    DECODERS["llama"]().save_pretrained(tmp_path)
    sizes = ["-i", "batch=2", "-i", "prompt=16", "-i", "context=64", "--no-tune", "--storage", "bfp8"]
    sizes += ["--set", "chip.array.shape=2x1"]
    status, output, _ = call("plan", f"hf:{tmp_path}", "-t", "wormhole", *sizes, "--json")
    figures, weights = json.loads(output), 2 * (64 * 192 + 64 * 288) + 2 * 300 * 64
    assert status == 0 and figures["prefill_seconds"] > 0 < figures["decode_seconds"]
    assert figures["device_bytes"] > weights
    assert "tokens/s" in call("plan", f"hf:{tmp_path}", "-t", "wormhole", *sizes)[1]
    status, _, complaint = call("emit", f"hf:{tmp_path}", "-t", "wormhole", *sizes, "--to", "metalium", "-o", tmp_path)
    assert status == 2 and "no values" in complaint


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--tokens", 0], "Each must be 1 or more"),
        (["--prompt", ""], "the prompt has 0 tokens"),
        (["--tokens", 30, "-i", "context=16"], "would overfill the cache, which holds 16"),
        (["-i", "context=0"], "context is 0"),
        (["-i", "contxt=9"], "unknown argument"),
        (["--temperature", -1], "Neither may be negative"),
    ],
)
def test_a_request_that_cannot_be_met(flags, complaint, llama, call):
    status, _, said = call("generate", f"hf:{llama[0]}", "-t", "cpu", "--prompt", "a", *flags)
    assert status == 2 and complaint in said


@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        (None, "a folder with a config.json"),
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, "needs code of its own"),
        ({"model_type": "unheard-of"}, "cannot read the configuration"),
        ({"model_type": "llama", "vocab_size": "many"}, "vocab_size.*many"),
        ({"model_type": "vit"}, "no causal language model"),
    ],
)
def test_a_model_that_cannot_be_read(config, complaint, tmp_path):
    if config:
        (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(mf.Error, match=complaint):
        mf.compile(f"hf:{tmp_path}", **CPU)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    monkeypatch.delitem(sys.modules, "meshfold.driver.language_model", raising=False)
    with pytest.raises(mf.Error, match=r"pip install.*\[hf\]"):
        mf.compile("hf:any", **CPU)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "cache"), [("llama", "dynamic"), ("gpt2", "static")])
@pytest.mark.thorough
def test_transformers_own_generate_under_torch_compile(name, cache, tmp_path):
    torch.compiler.reset()
    model, planned = saved_decoder(name, tmp_path), []
    expected = greedy(model, PROMPTS[1], 24)
    model.forward = torch.compile(model.forward, backend="meshfold", options=CPU | {"planned": planned})
    model.generation_config.cache_implementation = cache
    with torch.inference_mode(), warnings.catch_warnings():
        warnings.filterwarnings("error", "meshfold leaves")
        assert greedy(model, PROMPTS[1], 24) == expected
    assert len(planned) <= 3
