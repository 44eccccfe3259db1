"""Hugging Face's own architectures, with inputs for each: small with random weights, and as they are published."""

import torch
import transformers as hf

_ENCODER = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}


def _llama():
    config = hf.LlamaConfig(vocab_size=100, num_key_value_heads=2, use_cache=False, **_ENCODER)
    return hf.LlamaForCausalLM(config), {"input_ids": torch.randint(100, (1, 20))}


def _bert():
    config = hf.BertConfig(vocab_size=100, max_position_embeddings=32, **_ENCODER)
    mask = (torch.arange(20) < torch.tensor([[20], [13]])).long()
    return hf.BertForMaskedLM(config), {"input_ids": torch.randint(100, (2, 20)), "attention_mask": mask}


def _vit():
    config = hf.ViTConfig(image_size=32, patch_size=8, num_labels=10, **_ENCODER)
    return hf.ViTForImageClassification(config), {"pixel_values": torch.randn(1, 3, 32, 32)}


def _resnet():
    config = hf.ResNetConfig(embedding_size=16, hidden_sizes=[32, 64], depths=[1, 1], num_labels=10)
    return hf.ResNetForImageClassification(config), {"pixel_values": torch.randn(1, 3, 32, 32)}


def _whisper():
    sizes = {"d_model": 64, "encoder_ffn_dim": 96, "encoder_layers": 2, "encoder_attention_heads": 4}
    config = hf.WhisperConfig(num_mel_bins=20, max_source_positions=25, num_labels=10, **sizes)
    return hf.WhisperForAudioClassification(config), {"input_features": torch.randn(1, 20, 50)}


SMALL = {"llama": _llama, "bert": _bert, "vit": _vit, "resnet": _resnet, "whisper": _whisper}


def small(name, dtype=torch.bfloat16):
    """Its layers are scaled to matter: as Hugging Face starts them, they add too little for an error to show."""
    torch.manual_seed(0)
    model, inputs = SMALL[name]()
    for weight in model.requires_grad_(False).parameters():
        if weight.ndim > 1:
            weight.normal_(std=weight[0].numel() ** -0.5)
        else:
            weight += 0.1 * torch.randn_like(weight)
    return model.eval().to(dtype), in_type(inputs, dtype)


def full_size(name):
    """It is downloaded."""
    ids, pixels = {"input_ids": torch.ones(1, 128, dtype=torch.long)}, {"pixel_values": torch.zeros(1, 3, 224, 224)}
    kind, published, inputs = {
        "llama": (hf.AutoModelForCausalLM, "HuggingFaceTB/SmolLM2-135M-Instruct", ids | {"use_cache": False}),
        "bert": (
            hf.AutoModelForMaskedLM,
            "google-bert/bert-base-uncased",
            ids | {"attention_mask": ids["input_ids"] * 1},
        ),
        "vit": (hf.AutoModelForImageClassification, "google/vit-base-patch16-224", pixels),
        "resnet": (hf.AutoModelForImageClassification, "microsoft/resnet-50", pixels),
        "whisper": (hf.AutoModel, "openai/whisper-tiny", {"input_features": torch.zeros(1, 80, 3000)}),
    }[name]
    model = kind.from_pretrained(published, dtype=torch.bfloat16).eval()
    return model.encoder if name == "whisper" else model, in_type(inputs, torch.bfloat16)


def in_type(inputs, dtype):
    return {name: x.to(dtype) if torch.is_tensor(x) and x.is_floating_point() else x for name, x in inputs.items()}


def exact_logits(model, inputs):
    return model.double()(**in_type(inputs, torch.float64)).logits.numpy()


_DECODER = {**_ENCODER, "vocab_size": 300, "num_key_value_heads": 2, "eos_token_id": None, "bos_token_id": None}
DECODERS = {
    "llama": lambda: hf.LlamaConfig(**_DECODER),
    "mixtral": lambda: hf.MixtralConfig(num_local_experts=4, **_DECODER),
    "gpt2": lambda: hf.GPT2Config(n_embd=64, n_layer=2, n_head=4, n_positions=64, **_special(_DECODER)),
    "qwen3": lambda: hf.Qwen3Config(head_dim=32, **_DECODER),
    "gemma2": lambda: hf.Gemma2Config(head_dim=16, sliding_window=8, pad_token_id=None, **_DECODER),
}


def _special(settings):
    return {key: value for key, value in settings.items() if key.endswith(("_id", "vocab_size"))}


def saved_decoder(name, folder, seed=0):
    """A small causal language model, whose tokenizer takes a text's bytes."""
    import tokenizers

    torch.manual_seed(seed)
    model = hf.AutoModelForCausalLM.from_config(DECODERS[name]()).eval().requires_grad_(False)
    for weight in (weight for weight in model.parameters() if weight.ndim > 1):
        weight.copy_(torch.randn_like(weight).mul(weight.shape[-1] ** -0.5).bfloat16())
    model.save_pretrained(folder)
    by_bytes = tokenizers.ByteLevelBPETokenizer()
    by_bytes.train_from_iterator([], show_progress=False)
    template = "<{{ messages[0].content }}>"
    hf.PreTrainedTokenizerFast(tokenizer_object=by_bytes._tokenizer, chat_template=template).save_pretrained(folder)
    return model


def greedy(model, ids, count):
    prompt = torch.tensor([ids])
    tokens = model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=count, do_sample=False)
    return tokens[0, len(ids) :].tolist()
