"""Writing a Hugging Face folder, with no PyTorch."""

import json
import logging
import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from importlib import resources
from pathlib import Path

import jax
import jinja2
import numpy as np
from jax.typing import DTypeLike
from safetensors.numpy import save_file

from eov_jax.config import ModelConfig
from eov_jax.errors import EovError
from eov_jax.model.network import weight_shapes
from eov_jax.progress import progress_bar
from eov_jax.prompt.templates import TEMPLATES
from eov_jax.weights.folder import StoredModel
from eov_jax.weights.huggingface import INDEX_FILE, SINGLE_FILE
from eov_jax.weights.names import torch_tensors
from eov_jax.weights.settings import FORMAT_VERSION, OWN_KEY, Json, from_torch, stock_processors, to_torch
from eov_jax.weights.store import SHARD_BYTES, Weights, in_shards

STOCK_CLASSES = {"qwen3_vl": "Qwen3VL", "idefics3": "Idefics3"}
# While these weights are zero, as they start, an addition changes nothing.
_GATES = {"acsa": r"acsa\.norm\.", "deepstack": r"deepstack\.\d+\.down\."}
_SWITCHED_OFF = {"acsa": None, "deepstack": False}

log = logging.getLogger(__name__)


class _Selection(Weights):
    def __init__(self, source: Weights, names: Collection[str], dtype: DTypeLike | None) -> None:
        self._source = source
        self.specs = {
            name: jax.ShapeDtypeStruct(spec.shape, dtype or spec.dtype)
            for name, spec in source.specs.items()
            if name in names
        }

    def read(self, names: Sequence[str]) -> dict[str, np.ndarray]:
        group = self._source.read(names)
        return {name: group.pop(name).astype(self.specs[name].dtype, copy=False) for name in names}


def additions(config: ModelConfig) -> list[str]:
    """The modules that the stock architecture has no place for."""
    has = {"acsa": config.acsa, "deepstack": config.deepstack and config.family == "idefics3"}
    return [name for name, present in has.items() if present]


def is_stock(config: ModelConfig) -> bool:
    native_side = config.encoder.position_side * config.encoder.patch
    is_resampled = config.family == "idefics3" and config.pixels.max_area != native_side**2
    return not additions(config) and not is_resampled


def as_exported(
    model: StoredModel, stock: bool = False, drop: Collection[str] = (), dtype: DTypeLike | None = None
) -> StoredModel:
    """The model in `dtype`, less the additions that are untrained or that `drop` names."""
    present = additions(model.config)
    if unknown := [name for name in drop if name not in present]:
        raise EovError(f"cannot drop {unknown[0]}: {model.path} adds {' and '.join(present) or 'nothing'}")
    trained = [name for name in present if _is_trained(model.weights, name)]
    for name in sorted({*present} - {*trained}):
        log.info("The %s weights are untrained and change nothing, so they are left out", name)
    kept = [name for name in trained if name not in drop]
    if stock and kept:
        raise EovError(
            f"the stock architecture has no place for the trained {' and '.join(kept)} of {model.path}; "
            f"{' '.join(f'--drop {name}' for name in kept)} exports without, which changes its answers"
        )
    config = model.config.model_copy(
        update={name: _SWITCHED_OFF[name] for name in present if name not in kept}
    )
    if stock and not is_stock(config):
        raise EovError(
            f"{model.path} resamples its positions for another picture size, as stock Idefics3 cannot"
        )
    weights = _Selection(model.weights, weight_shapes(config), dtype)
    return replace(model, config=config, weights=weights, saved_fingerprint=None)


def export(
    model: StoredModel, folder: Path, dropped: Sequence[str] = (), shard_bytes: int = SHARD_BYTES
) -> None:
    """Fills an empty folder."""
    config = model.config
    _check_expressible(model)
    texts = {name: json.dumps(content, indent=2) for name, content in _settings_files(model).items()}
    texts["tokenizer.json"] = model.tokenizer.to_str()
    texts["chat_template.jinja"] = chat_template(config)
    texts["README.md"] = jinja2.Template(_source("weights.pytorch", "model_card.md.jinja")).render(
        name=folder.name,
        family=STOCK_CLASSES[config.family],
        weight_count=sum(map(math.prod, weight_shapes(config).values())),
        is_stock=is_stock(config),
        dropped=dropped,
        has_shapes=config.slis,
        windows=config.windows,
    )
    for module in ["processing_eov"] if is_stock(config) else ["processing_eov", "modeling_eov"]:
        texts |= _shipped("weights.pytorch", module)
    for name, text in texts.items():
        (folder / name).write_text(text.rstrip() + "\n", encoding="utf-8")
    _write_tensors(model, folder, shard_bytes)


def processor_settings(config: ModelConfig) -> Json:
    template = TEMPLATES[config.family]
    return {
        "version": FORMAT_VERSION,
        **config.model_dump(mode="json", include={"family", "pixels", "slis"}),
        **config.encoder.model_dump(include={"patch", "frames", "merge"}),
        "image": template.image,
        "video": template.video,
        "picture_start": "".join(template.picture_start),
        "picture_end": "".join(template.picture_end),
    }


def chat_template(config: ModelConfig) -> str:
    template = TEMPLATES[config.family]
    # The stock Idefics3 processor adds the markers around a picture itself, and Qwen's does not.
    is_qwen = config.family == "qwen3_vl"
    start, end = ("".join(template.picture_start), "".join(template.picture_end)) if is_qwen else ("", "")
    values = {
        "chat_start": "".join(template.chat_start),
        "turn_start": "".join(template.turn_start),
        "headers": template.headers,
        "text_lead": template.text_lead,
        "turn_end": template.turn_end,
        "image": start + template.image + end,
        "video": start + template.video + end,
    }
    settings = "".join(f"{{%- set {name} = {json.dumps(value)} -%}}\n" for name, value in values.items())
    return settings + _source("weights.pytorch", "chat_template.jinja")


def _settings_files(model: StoredModel) -> dict[str, Json]:
    config, template = model.config, TEMPLATES[model.config.family]
    token, stem = model.tokenizer.token_to_id, STOCK_CLASSES[config.family]
    ends = {"eos_token_id": token(template.turn_end), "pad_token_id": token(template.padding)}
    dtypes = Counter(spec.dtype.name for spec in model.weights.specs.values())
    network: Json = to_torch(config) | ends
    network |= {
        "architectures": [f"{stem}ForConditionalGeneration"],
        "dtype": next(iter(dtypes)) if len(dtypes) == 1 else "float32",
        "image_token_id": token(template.image),
    }
    if not is_stock(config):
        network[OWN_KEY] |= {
            "end_id": token(template.turn_end),
            "marker_ids": [*map(token, template.markers)],
        }
        network |= {
            "model_type": f"{OWN_KEY}_{config.family}",
            "architectures": [f"Eov{stem}ForConditionalGeneration"],
            "auto_map": {
                "AutoConfig": f"modeling_eov.Eov{stem}Config",
                "AutoModelForImageTextToText": f"modeling_eov.Eov{stem}ForConditionalGeneration",
            },
        }
    processor: Json = {
        "processor_class": f"{stem}Processor",
        "auto_map": {"AutoProcessor": "processing_eov.EovProcessor"},
        OWN_KEY: processor_settings(config),
    }
    if config.family == "qwen3_vl":
        markers = {"video": template.video, "vision_start": template.picture_start[0]}
        markers["vision_end"] = template.picture_end[0]
        network |= {f"{name}_token_id": token(marker) for name, marker in markers.items()}
    else:
        processor["image_seq_len"] = (
            config.pixels.max_area // (config.encoder.patch * config.encoder.merge) ** 2
        )
    padding_rows = list(range(config.token_count, config.decoder.vocab_size))
    image, video = stock_processors(config)
    files: dict[str, Json] = {
        "config.json": network,
        "generation_config.json": ends | ({"suppress_tokens": padding_rows} if padding_rows else {}),
        "processor_config.json": processor,
        "preprocessor_config.json": image,
        "video_preprocessor_config.json": video,
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",  # which takes tokenizer.json as it is
            "eos_token": template.turn_end,
            "pad_token": template.padding,
            "padding_side": "left",
            "clean_up_tokenization_spaces": False,
            "model_input_names": ["input_ids", "attention_mask"],
        },
    }
    return {name: content for name, content in files.items() if content}


def _check_expressible(model: StoredModel) -> None:
    """Whatever would not come back from the files unchanged, PyTorch would compute differently."""
    config = model.config
    back = from_torch(to_torch(config), {OWN_KEY: config.pixels}, {}, config.token_count)
    for part in ("encoder", "decoder"):
        for key, value in getattr(config, part):
            if getattr(getattr(back, part), key) != value:
                raise EovError(
                    f"{model.path}: transformers' {config.family} cannot express {part}.{key}={value}"
                )
    if config.family == "idefics3" and not config.pixels.square:
        raise EovError(f"{model.path}: transformers' idefics3 takes only square pictures")


def _write_tensors(model: StoredModel, folder: Path, shard_bytes: int) -> None:
    tensors = torch_tensors(model.config)
    specs = {
        name: jax.ShapeDtypeStruct(tensor.shape, model.weights.specs[tensor.parts[0]].dtype)
        for name, tensor in tensors.items()
    }
    shards = in_shards(specs, shard_bytes)
    weight_map: dict[str, str] = {}
    with progress_bar() as bar:
        for number, names in enumerate(bar.track(shards, description="Writing shards"), start=1):
            file = f"model-{number:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else SINGLE_FILE
            params = model.weights.read([part for name in names for part in tensors[name].parts])
            save_file({name: tensors[name].join(params) for name in names}, folder / file, {"format": "pt"})
            weight_map |= dict.fromkeys(names, file)
    if len(shards) > 1:
        size = sum(spec.size * spec.dtype.itemsize for spec in specs.values())
        index = {"metadata": {"total_size": size}, "weight_map": weight_map}
        (folder / INDEX_FILE).write_text(json.dumps(index, indent=2), encoding="utf-8")


def _is_trained(weights: Weights, addition: str) -> bool:
    gates = weights.read([name for name in weights.specs if re.match(_GATES[addition], name)])
    return any(value.any() for value in gates.values())


def _shipped(package: str, module: str) -> dict[str, str]:
    """A module of ours and all that it imports of ours, as files that lie side by side."""
    text = _source(package, f"{module}.py")
    ours = re.compile(r"^from (?:eov_jax\.([\w.]+))?\.(\w+) import", re.MULTILINE)
    # transformers would demand jaxtyping, although only a type checker imports it.
    flat = re.sub(r"if TYPE_CHECKING:\n    from jaxtyping .*\n\n", "", ours.sub(r"from .\2 import", text))
    files = {f"{module}.py": flat}
    for other_package, other in ours.findall(text):
        files |= _shipped(other_package or package, other)
    return files


def _source(package: str, name: str) -> str:
    return resources.files(f"eov_jax.{package}").joinpath(name).read_text(encoding="utf-8")
