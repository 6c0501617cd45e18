"""Reading a Hugging Face folder. Only JSON and safetensors are opened, so nothing in it is ever run."""

import json
import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from pydantic import ValidationError
from safetensors import SafetensorError, safe_open
from tokenizers import Tokenizer

from eov_jax.config import ModelConfig
from eov_jax.errors import EovError, check_version, explain
from eov_jax.model.network import weight_shapes
from eov_jax.prompt.templates import TEMPLATES
from eov_jax.weights.names import HEAD, torch_name, torch_tensors
from eov_jax.weights.settings import FORMAT_VERSION, OWN_KEY, Json, family_of, from_torch
from eov_jax.weights.store import Weights, check_shapes

SINGLE_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
MAX_JSON_BYTES = 2**24
MAX_DEPTH = 1024  # layers
_FLOATS = {"BF16": jnp.bfloat16, "F16": np.float16, "F32": np.float32, "F64": np.float64}

log = logging.getLogger(__name__)


class TorchWeights(Weights):
    """Safetensors files under our names. Their headers are checked against the config on opening."""

    def __init__(self, folder: Path, config: ModelConfig) -> None:
        self._family, self._tensors = config.family, torch_tensors(config)
        self._files: dict[str, Path] = {}
        found = {}
        for file in _weight_files(folder):
            for name, spec in _header(file):
                if name in found:
                    raise EovError(f"{name} is in both {self._files[name]} and {file}")
                self._files[name], found[name] = file, spec
        has_second_head = config.decoder.tied and found.pop(HEAD, None) is not None
        check_shapes(folder, found, {name: tensor.shape for name, tensor in self._tensors.items()})
        embedding = torch_name("decoder.embedding", config.family)
        if has_second_head and not np.array_equal(self._tensor(HEAD), self._tensor(embedding)):
            raise EovError(
                f"{folder}: config.json says tie_word_embeddings, but {HEAD} differs from {embedding}"
            )
        self.specs = {
            name: jax.ShapeDtypeStruct(shape, found[torch_name(name, config.family)].dtype)
            for name, shape in weight_shapes(config).items()
        }

    def read(self, names: Sequence[str]) -> dict[str, np.ndarray]:
        parts: dict[str, np.ndarray] = {}
        for theirs in dict.fromkeys(torch_name(name, self._family) for name in names):
            parts |= self._tensors[theirs].split(self._tensor(theirs))
        return {name: parts[name] for name in names}

    def _tensor(self, name: str) -> np.ndarray:
        # Opened anew each time, or the mapped pages of the whole file would pile up in memory.
        with safe_open(self._files[name], "numpy") as file:
            return file.get_tensor(name)


def read_description(folder: Path) -> tuple[ModelConfig, Tokenizer]:
    stock = read_json(folder / "config.json")
    try:
        family = family_of(stock)
        check_version(str(folder), stock.get(OWN_KEY, {}).get("version", FORMAT_VERSION), FORMAT_VERSION)
        tokenizer = read_tokenizer(folder / "tokenizer.json")
        config = from_torch(stock, *pixel_settings(folder), tokenizer.get_vocab_size())
    except ValidationError as error:
        raise EovError(f"{folder / 'config.json'}: {explain(error)}") from None
    except KeyError as error:
        raise EovError(f"{folder}: config.json or the processor's config lacks {error}") from None
    except (ValueError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise EovError(f"{folder}: {error}") from None
    if max(config.encoder.depth, config.decoder.depth) > MAX_DEPTH:
        raise EovError(f"{folder / 'config.json'} has over {MAX_DEPTH} layers")
    marker = TEMPLATES[family].image
    if (token := tokenizer.token_to_id(marker)) != stock.get("image_token_id", token):
        raise EovError(
            f"{folder}: image_token_id is {stock['image_token_id']}, but the tokenizer's {marker} is {token}"
        )
    return config, tokenizer


def read_json(path: Path | epath.Path) -> Json:
    if epath.Path(path).stat().length > MAX_JSON_BYTES:
        raise EovError(f"{path} is over {MAX_JSON_BYTES >> 20} MiB, too large for settings")
    try:
        content = json.loads(path.read_bytes().decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise EovError(f"{path} is not valid JSON in UTF-8: {error}") from None
    if not isinstance(content, dict):
        raise EovError(f"{path} must hold a JSON object")
    return content


def read_tokenizer(path: Path | epath.Path) -> Tokenizer:
    if not path.exists():
        raise EovError(f"{path} is missing: save the tokenizer beside the weights")
    try:
        tokenizer = Tokenizer.from_str(path.read_bytes().decode("utf-8-sig"))
    except Exception as error:  # tokenizers raises nothing narrower
        raise EovError(f"{path} is not a tokenizer: {error}") from None
    # Fine-tuning leaves its last call's settings in the file.
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def is_hub_id(name: str) -> bool:
    """`owner/model`, unless `owner` is a folder here: then it is a mistyped path."""
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)) and not Path(name).parent.is_dir()


def fetch(hub_id: str, weights: bool = True) -> Path:
    """A whole copy in the cache is used without asking the Hub."""
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(hub_id, "config.json")
        if isinstance(cached, str) and _is_whole(Path(cached).parent):
            return Path(cached).parent
        log.info("Downloading %s from the Hugging Face Hub", hub_id)
        patterns = [
            "*config.json",
            "tokenizer.json",
            *(("model*.safetensors", INDEX_FILE) if weights else ()),
        ]
        return Path(snapshot_download(hub_id, allow_patterns=patterns))
    except Exception as error:  # the HTTP client's errors share no base with the Hub's
        cause = " ".join(str(error).split())[:200]
        raise EovError(
            f"{hub_id} is no folder here, and the Hugging Face Hub did not give it: {cause}"
        ) from None


def _is_whole(folder: Path) -> bool:
    try:
        _weight_files(folder), pixel_settings(folder)
    except EovError:
        return False
    return (folder / "tokenizer.json").exists()


def pixel_settings(folder: Path) -> tuple[Json, Json]:
    """Of images and of video. Newer releases of transformers nest both in the processor's own file."""
    whole, image, video = (
        read_json(path) if (path := folder / f"{name}_config.json").exists() else {}
        for name in ("processor", "preprocessor", "video_preprocessor")
    )
    if OWN_KEY in whole:
        return {OWN_KEY: whole[OWN_KEY]["pixels"]}, {}
    if not (image := whole.get("image_processor", image)):
        raise EovError(
            f"{folder / 'preprocessor_config.json'} is missing: save the processor beside the weights"
        )
    return image, whole.get("video_processor", video)


def _weight_files(folder: Path) -> list[Path]:
    if (folder / SINGLE_FILE).exists():  # which transformers prefers too
        return [folder / SINGLE_FILE]
    if not (folder / INDEX_FILE).exists():
        pickles = "; .bin files are pickles, which are never opened" if any(folder.glob("*.bin")) else ""
        raise EovError(f"{folder} has neither {SINGLE_FILE} nor {INDEX_FILE}{pickles}")
    weight_map = read_json(folder / INDEX_FILE).get("weight_map")
    if not isinstance(weight_map, dict):
        raise EovError(f"{folder / INDEX_FILE} has no weight_map")
    names = sorted(set(map(str, weight_map.values())))
    for name in names:
        if Path(name).name != name or not (folder / name).is_file():
            raise EovError(f"{folder / INDEX_FILE} lists {name}, which is not a file in that folder")
    return [folder / name for name in names]


def _header(path: Path) -> Iterator[tuple[str, jax.ShapeDtypeStruct]]:
    try:
        with safe_open(path, "numpy") as file:
            for name in file.offset_keys():
                entry = file.get_slice(name)
                if (kind := entry.get_dtype()) not in _FLOATS:
                    raise EovError(f"{path}: {name} has type {kind}, not one of {', '.join(_FLOATS)}")
                yield name, jax.ShapeDtypeStruct(entry.get_shape(), _FLOATS[kind])
    except SafetensorError as error:
        raise EovError(f"{path} is truncated or is not a safetensors file: {error}") from None
