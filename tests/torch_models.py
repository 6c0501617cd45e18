"""Stock checkpoints that transformers itself builds and saves, as an oracle for import."""

import json

import pytest

from eov_jax.errors import EovError
from eov_jax.prompt.templates import TEMPLATES
from eov_jax.weights.huggingface import fetch
from tests.models import toy_tokenizer

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

_TEXT = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


def stock_model(family, tied):
    token = toy_tokenizer(family, slis=False).token_to_id
    text = _TEXT | {"vocab_size": toy_tokenizer(family, slis=False).get_vocab_size() + 5}
    shared = {"tie_word_embeddings": tied, "image_token_id": token(TEMPLATES[family].image)}
    vision = {"hidden_size": 24, "intermediate_size": 40, "patch_size": 4}
    if family == "qwen3_vl":
        rope = {"rope_type": "default", "rope_theta": 50.0, "mrope_section": [4, 2, 2]}
        vision |= {"depth": 4, "num_heads": 2, "out_hidden_size": 32, "num_position_embeddings": 25}
        config = transformers.Qwen3VLConfig(
            text_config=text | {"head_dim": 16, "rope_parameters": rope},
            vision_config=vision | {"deepstack_visual_indexes": [0, 2]},
            video_token_id=token("<|video_pad|>"),
            vision_start_token_id=token("<|vision_start|>"),
            vision_end_token_id=token("<|vision_end|>"),
            **shared,
        )
    else:
        config = transformers.Idefics3Config(
            text_config=text | {"model_type": "llama", "rope_theta": 50.0, "rms_norm_eps": 1e-3},
            vision_config=vision | {"num_hidden_layers": 4, "num_attention_heads": 2, "image_size": 24},
            scale_factor=3,
            pad_token_id=0,
            **shared,
        )
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    generator = torch.Generator().manual_seed(0)
    for name, value in model.named_parameters():
        is_gain = value.ndim == 1 and name.endswith("weight")
        std = value[0].numel() ** -0.5 if value.ndim > 1 and "embed_tokens" not in name else 0.3
        value.data.normal_(float(is_gain), std, generator=generator)
    return model


def stock_image_processor(family):
    statistics = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.4]}
    if family == "qwen3_vl":
        size = {"shortest_edge": 128, "longest_edge": 1024}
        return transformers.Qwen2VLImageProcessorPil(size=size, patch_size=4, **statistics)
    return transformers.Idefics3ImageProcessorPil(
        size={"longest_edge": 48}, max_image_size={"longest_edge": 24}, do_image_splitting=False, **statistics
    )


def save_stock(model, folder, **options):
    family = model.config.model_type
    model.save_pretrained(folder, **options)
    stock_image_processor(family).save_pretrained(folder)
    toy_tokenizer(family, slis=False).save(str(folder / "tokenizer.json"))
    if family == "qwen3_vl":
        size = {"shortest_edge": 128, "longest_edge": 4096}
        (folder / "video_preprocessor_config.json").write_text(json.dumps({"size": size}))
    return folder


def smolvlm_folder():
    try:
        return fetch("HuggingFaceTB/SmolVLM-256M-Instruct")
    except EovError:
        pytest.skip("needs SmolVLM from the Hugging Face Hub")


def tensors_in(folder):
    """Each tensor's type, shape and bytes, as PyTorch reads them."""
    from safetensors.torch import load_file

    return {
        name: (value.dtype, value.shape, value.flatten().view(torch.uint8).numpy().tobytes())
        for file in folder.glob("*.safetensors")
        for name, value in load_file(file).items()
    }
