"""Imported stock checkpoints against transformers, whose inputs are made without any code of ours."""

import math

import jax
import numpy as np
import pytest
from PIL import Image

from eov_jax.model.network import weight_shapes
from eov_jax.prompt.prompter import Prompter
from eov_jax.sharding.mesh import single_device_mesh
from eov_jax.weights.convert import to_orbax, to_torch
from eov_jax.weights.folder import open_model
from eov_jax.weights.known import QWEN3_VL_2B
from eov_jax.weights.names import torch_tensors
from eov_jax.weights.settings import to_torch as torch_config
from eov_jax.weights.verify import ANSWER, QUESTION, jax_stages, make_probe
from tests.torch_models import (
    save_stock,
    smolvlm_folder,
    stock_image_processor,
    stock_model,
    tensors_in,
    torch,
    transformers,
)


def our_logits(stored, config=None, probe=None):
    config = config or stored.config
    probe = probe or make_probe(Prompter(config, stored.tokenizer))
    run = jax.jit(lambda params: jax_stages(config, params, probe)["logits"])
    return np.asarray(run(stored.load(single_device_mesh())))


def their_logits(model, stored, **inputs):
    with torch.no_grad():
        return model(**inputs).logits[0, :, : stored.config.token_count].numpy()


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    model = stock_model("qwen3_vl", tied=True)
    stored = open_model(save_stock(model, tmp_path_factory.mktemp("qwen")))
    probe = make_probe(Prompter(stored.config, stored.tokenizer))
    processor = stock_image_processor("qwen3_vl")
    stills = processor(probe.stills, return_tensors="pt")
    assert stills["image_grid_thw"].tolist() == [[1, 4, 6], [1, 8, 2]]
    # The stock video processor needs torchvision. A pair of frames is two stills, one in each time slot.
    frames = processor([*probe.frames, probe.frames[-1]], return_tensors="pt")
    _, rows, columns = frames["image_grid_thw"][0].tolist()
    slots = frames["pixel_values"].reshape(2, 2, rows * columns, 3, 2, 16)[..., 0, :]
    video = slots.permute(0, 2, 3, 1, 4).reshape(2 * rows * columns, -1)

    def span(kind, count):
        return f"<|vision_start|>{f'<|{kind}_pad|>' * count}<|vision_end|>"

    pair = span("video", rows * columns // 4)
    shown = f"{span('image', 6)}{span('image', 4)}<0.2 seconds>{pair}<2.0 seconds>{pair}"
    text = f"<|im_start|>user\n{shown}{QUESTION}<|im_end|>\n<|im_start|>assistant\n{ANSWER}<|im_end|>"
    ids = torch.tensor([stored.tokenizer.encode(text).ids])
    kinds = (ids == model.config.image_token_id) + 2 * (ids == model.config.video_token_id)
    return stored, their_logits(
        model,
        stored,
        input_ids=ids,
        mm_token_type_ids=kinds,
        pixel_values_videos=video,
        video_grid_thw=torch.tensor([[2, rows, columns]]),
        **stills,
    )


def test_qwen_matches_on_two_unequal_images_and_a_video(qwen):
    stored, expected = qwen
    np.testing.assert_allclose(our_logits(stored), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("switched_off", ["deepstack", "mrope"])
def test_qwen_differs_with_a_part_switched_off(qwen, switched_off):
    stored, expected = qwen
    flat = stored.config.decoder.model_copy(update={"mrope_sections": None})
    change = {"deepstack": False} if switched_off == "deepstack" else {"decoder": flat}
    assert np.abs(our_logits(stored, stored.config.model_copy(update=change)) - expected).max() > 1e-2


def test_idefics3_matches_on_two_images(tmp_path):
    model = stock_model("idefics3", tied=False)
    stored = open_model(save_stock(model, tmp_path))
    probe = make_probe(Prompter(stored.config, stored.tokenizer))
    shown = f"<fake_token_around_image><global-img>{'<image>' * 4}<fake_token_around_image>" * 2
    text = f"<|im_start|>User:{shown}{QUESTION}<end_of_utterance>\nAssistant: {ANSWER}<end_of_utterance>"
    pixels = stock_image_processor("idefics3")([probe.stills], return_tensors="pt")
    ids = torch.tensor([stored.tokenizer.encode(text).ids])
    expected = their_logits(model, stored, input_ids=ids, **pixels)
    np.testing.assert_allclose(our_logits(stored), expected, rtol=0, atol=1e-4)


def test_real_smolvlm_matches():
    folder = smolvlm_folder()
    stored = open_model(folder)
    assert (stored.config.encoder.taps, stored.config.acsa, stored.config.slis) == ((2, 5, 8), None, None)
    probe = make_probe(Prompter(stored.config, stored.tokenizer))
    processor = transformers.AutoProcessor.from_pretrained(folder, do_image_splitting=False)
    content = [{"type": "image"}, {"type": "image"}, {"type": "text", "text": QUESTION}]
    text = processor.apply_chat_template(
        [{"role": "user", "content": content}, {"role": "assistant", "content": ANSWER}]
    )
    inputs = processor([[*map(Image.fromarray, probe.stills)]], text.rstrip(), return_tensors="pt")
    assert inputs["input_ids"][0].tolist() == probe.encoded.ids.tolist()
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    expected = their_logits(model, stored, **inputs)
    assert np.abs(our_logits(stored) - expected).max() < 1e-4 * np.abs(expected).max()


def test_real_smolvlm_goes_in_and_out_bit_for_bit(tmp_path):
    folder = smolvlm_folder()
    to_orbax(open_model(folder), tmp_path / "ours")
    to_torch(open_model(tmp_path / "ours"), tmp_path / "theirs")
    before, after = tensors_in(folder), tensors_in(tmp_path / "theirs")
    assert before.keys() == after.keys()
    assert [name for name in before if before[name] != after[name]] == []
    assert open_model(tmp_path / "theirs").config == open_model(folder).config


def test_the_2b_backbone_has_the_published_tensors():
    assert sum(map(math.prod, weight_shapes(QWEN3_VL_2B).values())) == 2_127_532_032
    shapes = {name: tensor.shape for name, tensor in torch_tensors(QWEN3_VL_2B).items()}
    with torch.device("meta"):
        config = transformers.Qwen3VLConfig.from_dict(torch_config(QWEN3_VL_2B))
        model = transformers.Qwen3VLForConditionalGeneration(config)
    assert len(shapes) == 625
    assert shapes == {name: tuple(value.shape) for name, value in model.named_parameters()}
