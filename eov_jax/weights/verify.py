"""Runs both frameworks on the same inputs, and compares them stage by stage.

PyTorch runs our installed classes, never code from the folder. The frameworks take turns, so that only one
float32 copy of the model is in memory.
"""

from collections import OrderedDict, defaultdict
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from eov_jax.config import ModelConfig
from eov_jax.errors import EovError
from eov_jax.model.compute import Compute, matmul_precision
from eov_jax.model.network import Params, Tokens, assemble
from eov_jax.prompt.messages import Message, Panel
from eov_jax.prompt.prompter import Encoded, Prompter
from eov_jax.prompt.strips import Strips, fill_strips
from eov_jax.sharding.mesh import single_device_mesh
from eov_jax.weights.export import chat_template, processor_settings
from eov_jax.weights.folder import StoredModel
from eov_jax.weights.huggingface import TorchWeights, pixel_settings, read_json
from eov_jax.weights.names import torch_name
from eov_jax.weights.settings import OWN_KEY

TOLERANCE = 1e-4  # of the largest value at the same patch or token
QUESTION, ANSWER = "What differs between these 2 scenes?", "The harbour has 13 more ships."
Stages = dict[str, Any]  # each stage's output: a row for each patch or token


class Difference(NamedTuple):
    stage: str
    absolute: float
    relative: float

    @property
    def passes(self) -> bool:
        return self.relative <= TOLERANCE  # which NaN fails


@dataclass(frozen=True)
class Probe:
    """Two unequal pictures of noise and, for Qwen3-VL, a video of three frames, in one conversation."""

    stills: list[np.ndarray]
    frames: list[np.ndarray]
    seconds: list[float]
    encoded: Encoded
    strips: Strips


def require_torch() -> None:
    if not (find_spec("torch") and find_spec("transformers")):
        raise EovError("--verify runs PyTorch too: pip install torch transformers")


def verify(ours: StoredModel, theirs: StoredModel) -> list[Difference]:
    """The stages that both have, in the order of computation. `theirs` is a Hugging Face folder."""
    require_torch()
    if not isinstance(theirs.weights, TorchWeights):
        raise EovError(f"--verify cannot run {theirs.path} in PyTorch: it is not a Hugging Face folder")
    probe = make_probe(Prompter(ours.config, ours.tokenizer))
    with matmul_precision(jnp.float32):
        run = jax.jit(lambda params: jax_stages(ours.config, params, probe))
        expected = jax.device_get(run(ours.load(single_device_mesh())))
    processor = _torch_processor(theirs)
    inputs = torch_inputs(processor, probe)
    if OWN_KEY not in pixel_settings(Path(theirs.path))[0]:
        inputs.update(_stock_pixels(theirs, probe))
    if not np.array_equal(probe.encoded.ids, inputs["input_ids"][0]):
        return [Difference("tokens", np.inf, np.inf)]  # and no later stage lines up
    found = _torch_stages(theirs, inputs, probe)
    compared = (_compare(name, value, found[name]) for name, value in expected.items() if name in found)
    return [Difference("tokens", 0, 0), *compared]


def make_probe(prompter: Prompter) -> Probe:
    encoder, rng = prompter.config.encoder, np.random.default_rng(0)
    unit = encoder.patch * encoder.merge
    seconds = [0.0, 0.5, 2.0] if prompter.config.family == "qwen3_vl" else []
    sizes = [(3 * unit + 3, 2 * unit - 1), (unit + 1, 4 * unit), *[(2 * unit, 3 * unit + 2)] * len(seconds)]
    pixels = [rng.integers(0, 256, (height, width, 3), np.uint8) for width, height in sizes]
    times = [None, None, *seconds]
    pictures = prompter.pictures([Panel(size, seconds=time) for size, time in zip(sizes, times, strict=True)])
    encoded = prompter.encode([Message("user", (*pictures, QUESTION)), Message("assistant", (ANSWER,))])
    *offsets, length = np.cumsum([0, *map(prompter.patch_count, pictures)]).tolist()
    strips = fill_strips(
        [prompter.patches(picture, pixels) for picture in pictures], offsets, 1, length, encoder
    )
    return Probe(pixels[:2], pixels[2:], seconds, encoded, strips)


def jax_stages(config: ModelConfig, params: Params, probe: Probe) -> Stages:
    stages: Stages = OrderedDict()  # which `jit` does not sort
    layers = count()

    def observe(name: str, value: jax.Array) -> None:
        stages[f"layer {next(layers)}" if name == "layer" else name] = value[0]

    network, compute, encoded = assemble(config, params), Compute(observe=observe), probe.encoded
    strips = Strips(*map(jnp.asarray, probe.strips))
    features = network.encoder(strips, compute)
    for block, tap in zip(config.encoder.taps, features.taps, strict=True):
        observe(f"tap {block}", tap)
    observe("encoder", features.last)
    visual = network.visual_tokens(features, strips.segments, compute)
    for index, tokens in enumerate(visual):
        observe(f"deepstack merger {index - 1}" if index else "merger", tokens)
    visual_index = np.where(encoded.visual, encoded.visual.cumsum() - 1, -1)
    row = encoded.ids, encoded.positions, visual_index, np.ones_like(encoded.ids), np.zeros_like(encoded.ids)
    hidden = network(visual, Tokens(*(jnp.asarray(values)[None] for values in row)), compute)
    observe("logits", network.decoder.logits(hidden)[..., : config.token_count])
    return stages


def torch_inputs(processor: Any, probe: Probe) -> Any:
    content: list[dict[str, Any]] = [{"type": "image"}] * len(probe.stills)
    content += [{"type": "video"}] * bool(probe.frames) + [{"type": "text", "text": QUESTION}]
    answer = [{"type": "text", "text": ANSWER}]
    text = processor.apply_chat_template(
        [{"role": "user", "content": content}, {"role": "assistant", "content": answer}]
    )
    video = {"videos": [probe.frames], "seconds": [probe.seconds]} if probe.frames else {}
    return processor(probe.stills, text.removesuffix("\n"), **video)


def _torch_processor(model: StoredModel) -> Any:
    from transformers import PreTrainedTokenizerFast

    from eov_jax.weights.pytorch.processing_eov import EovProcessor

    tokenizer = PreTrainedTokenizerFast.from_pretrained(Path(model.path))
    template = tokenizer.chat_template or chat_template(model.config)
    return EovProcessor(tokenizer, processor_settings(model.config), template)


def _stock_pixels(model: StoredModel, probe: Probe) -> Any:
    """A stock checkpoint's pictures come from its own processor."""
    import transformers

    is_qwen = model.config.family == "qwen3_vl"
    kind = transformers.Qwen2VLImageProcessorPil if is_qwen else transformers.Idefics3ImageProcessorPil
    options = {} if is_qwen else {"do_image_splitting": False}
    return kind.from_pretrained(Path(model.path), **options)(probe.stills, return_tensors="pt")


def _torch_model(model: StoredModel) -> Any:
    import torch
    import transformers

    from eov_jax.weights.pytorch import modeling_eov

    kind = {
        "qwen3_vl": transformers.Qwen3VLForConditionalGeneration,
        "idefics3": transformers.Idefics3ForConditionalGeneration,
        "eov_qwen3_vl": modeling_eov.EovQwen3VLForConditionalGeneration,
        "eov_idefics3": modeling_eov.EovIdefics3ForConditionalGeneration,
    }[read_json(model.path / "config.json")["model_type"]]
    transformers.logging.disable_progress_bar()
    return kind.from_pretrained(Path(model.path), dtype=torch.float32, use_safetensors=True)


def _torch_stages(stored: StoredModel, inputs: Any, probe: Probe) -> Stages:
    import torch

    config, model = stored.config, _torch_model(stored)
    seen: dict[str, list[Any]] = defaultdict(list)  # the encoder runs once for stills and once for video

    def watch(stage: str, norm: str, of_input: bool = False) -> None:
        """Records the module that holds this norm of ours, or the norm if the stage is `encoder`."""

        def record(module: Any, args: Any, output: Any) -> None:
            seen[stage].append((args[0] if of_input else output).flatten(0, -2).clone())

        steps = torch_name(f"{norm}.scale", config.family).split(".")
        module = model.get_submodule(".".join(steps[: -1 if norm == "encoder.norm" else -2]))
        module.register_forward_hook(record, prepend=True)

    encoder, is_qwen = config.encoder, config.family == "qwen3_vl"
    watch("patches", "encoder.blocks.0.mlp_norm", of_input=True)
    watch("encoder", f"encoder.blocks.{encoder.depth - 1}.mlp_norm" if is_qwen else "encoder.norm")
    watch("merger", "decoder.layers.0.mlp_norm", of_input=True)
    for index, block in enumerate(encoder.taps):
        watch(f"tap {block}", f"encoder.blocks.{block}.mlp_norm")
        if config.deepstack:
            watch(f"deepstack merger {index}", f"deepstack.{index}.norm")
    if config.acsa:
        watch("acsa", "acsa.norm")
    for index in range(config.decoder.depth):
        watch(f"layer {index}", f"decoder.layers.{index}.mlp_norm")
    with torch.no_grad():
        seen["logits"].append(model(**inputs, use_cache=False).logits[0, :, : config.token_count])
    if is_qwen:
        seen["pixels"] = [inputs["pixel_values"], inputs["pixel_values_videos"]]
    else:
        seen["pixels"] = [
            torch.nn.functional.unfold(
                inputs["pixel_values"][0], encoder.patch, stride=encoder.patch
            ).mT.flatten(0, 1)
        ]
    stages = {stage: torch.cat(parts).numpy() for stage, parts in seen.items()}
    stages["merger"] = stages["merger"][probe.encoded.visual]
    if not is_qwen:  # its patches run row by row, and ours block by block
        row, column, rows, columns = probe.strips.places[0].T
        order = ((probe.strips.segments[0] - 1) * rows + row) * columns + column
        by_patch = ("pixels", "patches", "tap", "encoder", "acsa")
        stages |= {stage: value[order] for stage, value in stages.items() if stage.startswith(by_patch)}
    return stages


def _compare(stage: str, ours: np.ndarray, theirs: np.ndarray) -> Difference:
    if ours.shape != theirs.shape:
        return Difference(stage, np.inf, np.inf)
    errors = np.abs(ours - theirs).max(-1)
    scales = np.maximum(np.abs(theirs).max(-1), 1e-30)
    return Difference(stage, float(errors.max()), float((errors / scales).max()))
