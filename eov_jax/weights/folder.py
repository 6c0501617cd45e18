"""Opening any model, and saving ours.

A model folder holds `tokenizer.json`, the Orbax checkpoint `weights/`, and `eov.json`. That file is written
last, so a folder that has it is complete, even in storage that cannot rename.
"""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from etils import epath
from jax.experimental import multihost_utils
from jax.sharding import Mesh
from jax.typing import DTypeLike
from pydantic import ValidationError
from tokenizers import Tokenizer

from eov_jax.config import ModelConfig, Settings
from eov_jax.data.files import is_remote, staged
from eov_jax.errors import EovError, check_version, explain
from eov_jax.model.network import Params, weight_shapes
from eov_jax.sharding.hosts import barrier, is_leader
from eov_jax.slis.vocabulary import Vocabulary
from eov_jax.weights import huggingface
from eov_jax.weights.store import (
    SHARD_BYTES,
    OrbaxWeights,
    Weights,
    check_shapes,
    in_shards,
    save_weights,
    stream_weights,
)

FORMAT_VERSION = 1
DESCRIPTION_FILE = "eov.json"
_UNFINISHED_FILE = "eov.unfinished"  # marks a folder as ours to clear


class _Description(Settings):
    version: int
    fingerprint: str | None = None
    model: ModelConfig


class Described(NamedTuple):
    config: ModelConfig
    tokenizer: Tokenizer


@dataclass(frozen=True)
class StoredModel:
    """A checked model whose weights are still on disk."""

    path: epath.Path
    config: ModelConfig
    tokenizer: Tokenizer
    weights: Weights
    saved_fingerprint: str | None = None

    def load(self, mesh: Mesh, dtype: DTypeLike = np.float32, names: Iterable[str] | None = None) -> Params:
        """The weights, or those named, each straight into its shards. Every host calls this."""
        return self.weights.load(list(self.weights.specs if names is None else names), mesh, dtype)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the weights, the same in every format. It reads them all, unless it was saved."""
        if self.saved_fingerprint:
            return self.saved_fingerprint
        digests: dict[str, str] = {}
        for names in in_shards(self.weights.specs):
            digests |= _digests(self.weights.read(names))
        return _fingerprint(digests)


class _CheckedWeights(OrbaxWeights):
    """Once all have been read, as in a conversion, they are held to their saved fingerprint."""

    def __init__(self, path: epath.Path, fingerprint: str | None) -> None:
        super().__init__(path)
        self._expected, self._digests = fingerprint, dict[str, str]()

    def read(self, names: Sequence[str]) -> dict[str, np.ndarray]:
        group = super().read(names)
        self._digests |= _digests(group)
        if len(self._digests) == len(self.specs) and _fingerprint(self._digests) != self._expected:
            raise EovError(f"the weights in {self.path} are damaged: they differ from those that were saved")
        return group


def open_model(name: epath.PathLike) -> StoredModel:
    """A model folder, a run's work folder, a training checkpoint, a Hugging Face folder or a Hub id."""
    path = epath.Path(name)
    if not path.exists() and huggingface.is_hub_id(os.fspath(name)):
        path = epath.Path(huggingface.fetch(os.fspath(name)))
    if not path.is_dir():
        problem = "is a file: give the model's folder" if path.exists() else "does not exist"
        raise EovError(f"the model {path} {problem}")
    if any((path / "model" / file).exists() for file in (DESCRIPTION_FILE, _UNFINISHED_FILE)):
        path /= "model"
    if (path / DESCRIPTION_FILE).exists():
        model = _open_ours(path)
    elif (path / "params").is_dir() and (path.parent / DESCRIPTION_FILE).exists():
        model = _open_ours(path.parent, OrbaxWeights(path, "params"))
    elif (path / _UNFINISHED_FILE).exists():
        raise EovError(f"{path} is incomplete: its writing was interrupted, or is still going on")
    elif (path / "checkpoints").is_dir():
        raise EovError(f"the run in {path} has no model yet: let it finish, or give one of its checkpoints")
    elif not (path / "config.json").exists():
        raise EovError(f"{path} is not a model: it has neither {DESCRIPTION_FILE} nor config.json")
    elif is_remote(path):
        raise EovError(f"{path}: a Hugging Face folder must be on a local disk")
    else:
        config, tokenizer = huggingface.read_description(Path(path))
        model = StoredModel(path, config, tokenizer, huggingface.TorchWeights(Path(path), config))
    _check_tokens(path, model.config, model.tokenizer)
    return model


def open_description(name: str) -> Described | StoredModel:
    """As `open_model`, for those who need no weights: a Hub model's are not downloaded."""
    if not epath.Path(name).exists() and huggingface.is_hub_id(name):
        return Described(*huggingface.read_description(huggingface.fetch(name, weights=False)))
    return open_model(name)


def save_model(path: epath.PathLike, config: ModelConfig, tokenizer: Tokenizer, params: Params) -> None:
    """Every host calls this. It replaces a model folder, whole or interrupted, and refuses any other."""
    specs = {name: jax.ShapeDtypeStruct(value.shape, value.dtype) for name, value in params.items()}
    check_shapes("the model to save", specs, weight_shapes(config))

    def write(target: epath.Path) -> dict[str, str]:
        save_weights(target, params)
        return _digests(params)

    _write_folder(epath.Path(path), config, tokenizer, write)


def copy_model(model: StoredModel, path: epath.PathLike, shard_bytes: int = SHARD_BYTES) -> None:
    """Saves any stored model as a model folder, from one process, a shard at a time."""
    digests: dict[str, str] = {}

    def read(names: list[str]) -> Params:
        group = model.weights.read(names)
        digests.update(_digests(group))
        return group

    def write(target: epath.Path) -> dict[str, str]:
        stream_weights(target, map(read, in_shards(model.weights.specs, shard_bytes)))
        return digests

    _write_folder(epath.Path(path), model.config, model.tokenizer, write)


def describe_model(
    path: epath.Path, config: ModelConfig, tokenizer: Tokenizer, fingerprint: str | None = None
) -> None:
    """One host calls this. In a folder of training checkpoints, it lets each of them open as a model."""
    description = _Description(version=FORMAT_VERSION, fingerprint=fingerprint, model=config)
    texts = {"tokenizer.json": tokenizer.to_str(), DESCRIPTION_FILE: description.model_dump_json(indent=2)}
    for name, text in texts.items():
        if not (path / name).exists() or (path / name).read_bytes() != text.encode():
            with staged(path / name) as draft:
                draft.write_text(text, encoding="utf-8")


def _write_folder(
    path: epath.Path, config: ModelConfig, tokenizer: Tokenizer, write: Callable[[epath.Path], dict[str, str]]
) -> None:
    _check_tokens(path, config, tokenizer)
    names = {entry.name for entry in path.iterdir()} if path.exists() else set()
    if names and not names & {DESCRIPTION_FILE, _UNFINISHED_FILE}:
        raise EovError(f"{path} exists and is not a model folder, so it is left alone")
    barrier("model folder checked")
    if is_leader():
        path.mkdir(parents=True, exist_ok=True)
        (path / _UNFINISHED_FILE).write_text("")
        (path / DESCRIPTION_FILE).unlink(missing_ok=True)
        for name in names:
            if name == "weights" or name.startswith(("weights.orbax-", "weights.partial_save")):
                (path / name).rmtree()
    barrier("model folder cleared")
    digests = write(path / "weights")
    if is_leader():
        describe_model(path, config, tokenizer, _fingerprint(digests))
        (path / _UNFINISHED_FILE).unlink()
    barrier("model folder written")


def _open_ours(path: epath.Path, weights: OrbaxWeights | None = None) -> StoredModel:
    content = huggingface.read_json(path / DESCRIPTION_FILE)
    if isinstance(version := content.get("version"), int):
        check_version(str(path), version, FORMAT_VERSION)
    try:
        description = _Description.model_validate(content)
    except ValidationError as error:
        raise EovError(f"{path / DESCRIPTION_FILE}: {explain(error)}") from None
    weights = weights or _CheckedWeights(path / "weights", description.fingerprint)
    check_shapes(weights.path, weights.specs, weight_shapes(description.model))
    tokenizer = huggingface.read_tokenizer(path / "tokenizer.json")
    return StoredModel(path, description.model, tokenizer, weights, description.fingerprint)


def _check_tokens(path: epath.Path, config: ModelConfig, tokenizer: Tokenizer) -> None:
    if config.token_count > (rows := config.decoder.vocab_size):
        raise EovError(
            f"{path}: the tokenizer has {config.token_count} tokens, but the embedding {rows} rows"
        )
    if config.slis:
        vocabulary = Vocabulary(**config.slis.model_dump())
        if [tokenizer.token_to_id(token) for token in vocabulary.tokens] != list(vocabulary.ids):
            raise EovError(
                f"{path}: the tokenizer lacks the model's spatial tokens, or has them at other ids"
            )


def _digests(params: Mapping[str, np.ndarray | jax.Array]) -> dict[str, str]:
    return {
        name: hashlib.sha256(value.ravel().view(np.uint8).data).hexdigest() for name, value in _whole(params)
    }


def _whole(params: Mapping[str, np.ndarray | jax.Array]) -> Iterator[tuple[str, np.ndarray]]:
    for name, value in sorted(params.items()):
        if isinstance(value, jax.Array) and not value.is_fully_addressable:
            value = multihost_utils.process_allgather(value, tiled=True)
        yield name, np.asarray(value)


def _fingerprint(digests: dict[str, str]) -> str:
    return hashlib.sha256(json.dumps(digests, sort_keys=True).encode()).hexdigest()[:16]
