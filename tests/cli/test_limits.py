"""Past a stated limit comes a refusal, within a cap on memory and time."""

import json
import resource

import pytest
from support.runs import meshfold

SMALL = {"model_type": "llama", "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "vocab_size": 99}


def capped():
    resource.setrlimit(resource.RLIMIT_DATA, (3 << 30, 3 << 30))
    resource.setrlimit(resource.RLIMIT_CPU, (60, 60))


def refusal(*arguments):
    finished = meshfold("plan", *arguments, "-t", "wormhole", preexec_fn=capped)
    assert finished.returncode == 2, finished.stderr
    return finished.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "flags", "limit"),
    [
        ({"num_hidden_layers": 100_000}, (), "0 to 1,024"),
        ({"num_hidden_layers": 1, "max_position_embeddings": 10**12}, ("-i", "context=100000000000"), "16,777,216"),
    ],
)
def test_a_language_model(config, flags, limit, tmp_path):
    pytest.importorskip("transformers")
    (tmp_path / "config.json").write_text(json.dumps(SMALL | config))
    assert limit in refusal(f"hf:{tmp_path}", *flags)


def test_parts():
    assert "the limit is 256" in refusal("softmax", "-i", "x=64x64:bf16", "--pin", "parts=1000000000")
