"""`ModelConfig` to and from the JSON files of a Hugging Face folder."""

import math
from typing import Any

from PIL import Image

from eov_jax.config import Family, ModelConfig

Json = dict[str, Any]
FORMAT_VERSION = 1
OWN_KEY = "eov"  # holds, in a config or a processor's config, what the stock keys cannot say

# Our field: their key, and the value that transformers assumes when a file leaves it out.
_Fields = dict[str, tuple[str, Any]]
_ENCODER: dict[Family, _Fields] = {
    "qwen3_vl": {
        "width": ("hidden_size", 1152),
        "depth": ("depth", 27),
        "heads": ("num_heads", 16),
        "mlp_width": ("intermediate_size", 4304),
        "patch": ("patch_size", 16),
        "frames": ("temporal_patch_size", 2),
        "merge": ("spatial_merge_size", 2),
    },
    "idefics3": {
        "width": ("hidden_size", 1152),
        "depth": ("num_hidden_layers", 12),
        "heads": ("num_attention_heads", 16),
        "mlp_width": ("intermediate_size", 3072),
        "patch": ("patch_size", 32),
        "norm_eps": ("layer_norm_eps", 1e-6),
    },
}
_DECODER: _Fields = {
    "width": ("hidden_size", 4096),
    "depth": ("num_hidden_layers", 32),
    "heads": ("num_attention_heads", 32),
    "kv_heads": ("num_key_value_heads", None),
    "head_width": ("head_dim", None),
    "mlp_width": ("intermediate_size", None),
    "vocab_size": ("vocab_size", None),
    "norm_eps": ("rms_norm_eps", 1e-6),
    "max_positions": ("max_position_embeddings", 2048),
}
# Settings that change the computation, of which we implement one value.
_FIXED: dict[str, Json] = {
    "vision_config": {"hidden_act": "gelu_pytorch_tanh"},
    "text_config": {"hidden_act": "silu", "attention_bias": False},
}
_TEXT_TYPES = {"qwen3_vl": "qwen3_vl_text", "idefics3": "llama"}


def from_torch(stock: Json, image: Json, video: Json, token_count: int) -> ModelConfig:
    """From config.json and the settings of the image and video processors. Raises `ValueError`."""
    family, own = family_of(stock), stock.get(OWN_KEY, {})
    vision, text = stock["vision_config"], stock["text_config"]
    _require(stock, {"quantization_config": None})
    _require(text, {"model_type": _TEXT_TYPES[family]}, "text_config.")
    for section, values in _FIXED.items():
        _require(stock[section], values, f"{section}.")
    encoder, decoder = _read(vision, _ENCODER[family]), _read(text, _DECODER)
    rope = {"rope_theta": text.get("rope_theta")} | (
        text.get("rope_parameters") or text.get("rope_scaling") or {}
    )
    _require(rope, {"rope_type": "default", "type": "default", "mrope_interleaved": True}, "RoPE's ")
    decoder["kv_heads"] = decoder["kv_heads"] or decoder["heads"]
    decoder["tied"] = stock.get("tie_word_embeddings", text.get("tie_word_embeddings", False))
    native_taps = vision.get("deepstack_visual_indexes", (8, 16, 24)) if family == "qwen3_vl" else ()
    quarters = {max(encoder["depth"] * quarter // 4 - 1, 0) for quarter in (1, 2, 3)}
    encoder["taps"] = sorted(native_taps or own.get("taps", quarters))
    if family == "qwen3_vl":
        encoder["position_side"] = math.isqrt(vision.get("num_position_embeddings", 2304))
        encoder["rope_theta"] = (vision.get("rope_parameters") or {}).get("rope_theta", 10_000.0)
        decoder["head_width"] = decoder["head_width"] or 128
        decoder["rope_theta"] = rope["rope_theta"] or 500_000.0
        decoder["mrope_sections"] = rope.get("mrope_section", (24, 20, 20))
    else:
        side = vision.get("image_size", 224) // encoder["patch"]
        encoder |= {"position_side": side, "frames": 1, "merge": stock.get("scale_factor", 2)}
        decoder["head_width"] = decoder["head_width"] or decoder["width"] // decoder["heads"]
        decoder["rope_theta"] = rope["rope_theta"] or 10_000.0
    return ModelConfig.model_validate(
        {
            "family": family,
            "encoder": encoder,
            "decoder": decoder,
            "pixels": image.get(OWN_KEY) or _stock_pixels(family, image, video),
            "token_count": token_count,
            "deepstack": bool(native_taps) if family == "qwen3_vl" else own.get("deepstack", False),
            **{key: own[key] for key in ("acsa", "slis", "sensors", "windows") if key in own},
        }
    )


def family_of(stock: Json) -> Family:
    found = stock.get("model_type")
    for family in _ENCODER:
        if found in (family, f"{OWN_KEY}_{family}"):
            return family
    raise ValueError(f"the architecture {found!r} is not supported; {' and '.join(_ENCODER)} are")


def to_torch(config: ModelConfig) -> Json:
    """What config.json says of the network."""
    encoder, decoder = config.encoder, config.decoder
    vision = _write(encoder, _ENCODER[config.family]) | _FIXED["vision_config"]
    text = _write(decoder, _DECODER) | _FIXED["text_config"] | {"model_type": _TEXT_TYPES[config.family]}
    tied = {"tie_word_embeddings": decoder.tied}
    # The older spelling of RoPE, which every version of transformers and the other runtimes read.
    text |= tied | {"rope_theta": decoder.rope_theta}
    own = config.model_dump(mode="json", include={"deepstack", "acsa", "slis", "sensors", "windows"})
    own |= {"version": FORMAT_VERSION, "taps": list(encoder.taps)}
    stock = {"model_type": config.family, "vision_config": vision, "text_config": text, OWN_KEY: own} | tied
    if config.family == "idefics3":
        vision["image_size"] = encoder.position_side * encoder.patch
        return stock | {"scale_factor": encoder.merge}
    vision |= {
        "num_position_embeddings": encoder.position_side**2,
        "out_hidden_size": decoder.width,
        "deepstack_visual_indexes": list(encoder.taps) if config.deepstack else [],
        "rope_parameters": {"rope_type": "axial", "rope_theta": encoder.rope_theta},
    }
    sections = list(decoder.mrope_sections or (decoder.head_width // 2, 0, 0))
    text["rope_scaling"] = {"rope_type": "default", "mrope_interleaved": True, "mrope_section": sections}
    return stock


def stock_processors(config: ModelConfig) -> tuple[Json, Json]:
    """The settings of the stock image and video processors."""
    pixels, encoder = config.pixels, config.encoder
    shared = {
        "image_mean": list(pixels.mean),
        "image_std": list(pixels.std),
        "resample": int(Image.Resampling[pixels.resample.upper()]),
    }
    if config.family == "idefics3":
        side = math.isqrt(pixels.max_area)
        return shared | {
            "image_processor_type": "Idefics3ImageProcessor",
            "do_image_splitting": False,
            "do_resize": bool(pixels.staging_edge),
            "size": {"longest_edge": pixels.staging_edge or side},
            "max_image_size": {"longest_edge": side},
        }, {}
    shared |= {
        "patch_size": encoder.patch,
        "temporal_patch_size": encoder.frames,
        "merge_size": encoder.merge,
    }
    return shared | {
        "image_processor_type": "Qwen2VLImageProcessor",
        "size": {"shortest_edge": pixels.min_area, "longest_edge": pixels.max_area},
    }, shared | {
        "video_processor_type": "Qwen3VLVideoProcessor",
        "size": {"shortest_edge": pixels.video_min_area, "longest_edge": pixels.video_max_area},
    }


def _stock_pixels(family: Family, image: Json, video: Json) -> Json:
    _require(image, {"do_rescale": True, "do_normalize": True}, "the image processor's ")
    if not math.isclose(image.get("rescale_factor", 1 / 255), 1 / 255, rel_tol=1e-6):
        raise ValueError(f"a rescale_factor of {image['rescale_factor']} is not supported; 1/255 is")
    default = Image.Resampling.LANCZOS if family == "idefics3" else Image.Resampling.BICUBIC
    pixels = {
        "mean": image["image_mean"],
        "std": image["image_std"],
        "resample": Image.Resampling(image.get("resample", default)).name.lower(),
    }
    if family == "idefics3":
        area = image["max_image_size"]["longest_edge"] ** 2
        staging = image["size"]["longest_edge"] if image.get("do_resize", True) else 0
        return pixels | {"min_area": area, "max_area": area, "square": True, "staging_edge": staging}
    pixels["min_area"] = image.get("min_pixels") or image["size"]["shortest_edge"]
    pixels["max_area"] = image.get("max_pixels") or image["size"]["longest_edge"]
    if size := video.get("size"):
        pixels |= {"video_min_area": size["shortest_edge"], "video_max_area": size["longest_edge"]}
    return pixels


def _read(section: Json, fields: _Fields) -> Json:
    return {ours: section.get(theirs, default) for ours, (theirs, default) in fields.items()}


def _write(settings: object, fields: _Fields) -> Json:
    return {theirs: getattr(settings, ours) for ours, (theirs, _) in fields.items()}


def _require(section: Json, values: Json, owner: str = "") -> None:
    for key, value in values.items():
        if section.get(key, value) != value:
            raise ValueError(f"{owner}{key} is {section[key]!r}, which is not supported")
