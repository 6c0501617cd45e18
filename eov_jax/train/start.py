"""The model that a run starts from: a stored one with the method's additions, or a new one."""

import logging
from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float
from pydantic import ValidationError
from tokenizers import Tokenizer

from eov_jax.config import AcsaConfig, ModelConfig, SlisConfig, TrainConfig
from eov_jax.errors import EovError, explain
from eov_jax.model.initial import EMBEDDING_STD, generator, initial_weight, spatial_embeddings
from eov_jax.model.network import Params, weight_shapes
from eov_jax.prompt.templates import learn_tokenizer, with_spatial_tokens
from eov_jax.sharding.rules import shard_weight, weight_sharding
from eov_jax.slis.vocabulary import Vocabulary
from eov_jax.weights.folder import Described, StoredModel

log = logging.getLogger(__name__)

_TABLES = ("decoder.embedding", "decoder.head")
_ROW_MULTIPLE = 128
# Of the spread of a pretrained table's rows. More would let new tokens outbid the old ones at first.
_NEW_ROW_SPREAD = 0.5


def starting_model(
    config: TrainConfig, stored: Described | StoredModel | None, texts: Callable[[], Iterable[str]]
) -> tuple[ModelConfig, Tokenizer]:
    """A new model learns its text tokens from `texts`."""
    if stored is None:
        assert config.architecture is not None
        tokenizer = learn_tokenizer(config.architecture.family, texts(), config.text_tokens)
        base = config.architecture.model_copy(update={"token_count": tokenizer.get_vocab_size()})
    else:
        base, tokenizer = stored.config, stored.tokenizer
    model = with_method(base, config)
    assert model.slis is not None
    if base.slis is None:
        tokenizer = with_spatial_tokens(tokenizer, Vocabulary(**model.slis.model_dump()))
    return model, tokenizer


def with_method(base: ModelConfig, config: TrainConfig) -> ModelConfig:
    """`base` with ACSA, DeepStack and the spatial tokens, as far as the run asks for them."""
    method, encoder = config.method, base.encoder
    usual = base.acsa or AcsaConfig(rank=max(encoder.width // 8, 1), heads=encoder.heads)
    acsa = AcsaConfig(rank=method.acsa_rank or usual.rank, heads=method.acsa_heads or usual.heads)
    first_id = base.slis.first_id if base.slis else base.token_count
    slis = SlisConfig(first_id=first_id, grid=method.mask_grid, frame=method.mask_frame)
    if base.acsa and acsa != base.acsa:
        raise EovError(f"{config.init_from} has an ACSA of {base.acsa}, which training cannot change")
    if base.slis and slis.grid != base.slis.grid:
        raise EovError(f"{config.init_from} has tokens for masks of method.mask_grid={base.slis.grid} only")
    if encoder.width % acsa.heads:
        raise EovError(f"method.acsa_heads={acsa.heads} does not divide the encoder's width, {encoder.width}")
    token_count = max(Vocabulary(**slis.model_dump()).ids.stop, base.token_count)
    rows = max(-(-token_count // _ROW_MULTIPLE) * _ROW_MULTIPLE, base.decoder.vocab_size)
    changes = {
        "acsa": acsa if method.acsa else None,
        "deepstack": method.deepstack,
        "slis": slis,
        "token_count": token_count,
        "decoder": base.decoder.model_copy(update={"vocab_size": rows}),
        "pixels": base.pixels.model_dump() | config.pixels,
        "sensors": config.sensors or base.sensors,
    }
    try:
        return ModelConfig.model_validate(dict(base) | changes)
    except ValidationError as error:
        raise EovError(explain(error)) from None


def new_rows(model: ModelConfig, base: ModelConfig | None) -> dict[str, int]:
    """The first new row of each weight that a stored model lacks in whole or in part."""
    if base is None:
        return {}
    rows = dict.fromkeys(weight_shapes(model).keys() - weight_shapes(base).keys(), 0)
    return rows if base.slis else rows | dict.fromkeys(_TABLES, base.token_count)


def initial_params(config: TrainConfig, model: ModelConfig, stored: StoredModel | None, mesh: Mesh) -> Params:
    assert model.slis is not None
    shapes = weight_shapes(model)
    loaded = stored.load(mesh) if stored else {}
    if dropped := {name.split(".")[0] for name in loaded.keys() - shapes.keys()}:
        log.warning(
            "Leaving out the %s of %s, as the config asks.", " and ".join(sorted(dropped)), config.init_from
        )
    vocabulary = Vocabulary(**model.slis.model_dump())
    params = {}
    for name, shape in shapes.items():
        value = loaded.pop(name, None)
        if name in _TABLES and not (stored and stored.config.slis):
            rows = spatial_embeddings(
                vocabulary, shape[1], config.method.smooth_start, generator(name, config.seed + 1)
            )
            if value is None:
                table = initial_weight(name, shape, model, config.seed)
                table[vocabulary.ids] = EMBEDDING_STD * rows
                value = shard_weight(name, table, mesh)
            else:
                extend = jax.jit(
                    _extend, static_argnums=(2, 3), out_shardings=weight_sharding(name, shape, mesh)
                )
                value = extend(value, rows, vocabulary.first_id, shape[0])
        params[name] = (
            shard_weight(name, initial_weight(name, shape, model, config.seed), mesh)
            if value is None
            else value
        )
    return params


def _extend(
    table: Float[Array, "old width"], rows: Float[np.ndarray, "new width"], first_id: int, length: int
) -> Float[Array, "length width"]:
    """New rows lie around the mean of the text tokens'. They replace any spare rows that the table had."""
    text = table[:first_id]
    extended = jnp.concatenate([text, text.mean(0) + _NEW_ROW_SPREAD * text.std(0) * rows])
    return jnp.pad(extended, ((0, length - len(extended)), (0, 0)))
