"""Exports, loaded as a colleague would load them."""

import json
import os
import re
import subprocess
import sys
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file, save_file

from eov_jax.cli.main import app
from eov_jax.config import MeshConfig, WindowConfig
from eov_jax.errors import EovError
from eov_jax.infer.model import Model
from eov_jax.prompt.messages import Message, Panel
from eov_jax.prompt.prompter import Prompter
from eov_jax.sensors.media import as_media
from eov_jax.sensors.scene import open_scene
from eov_jax.sharding.mesh import make_mesh
from eov_jax.sharding.rules import shard_weight
from eov_jax.slis.shapes import Shape, mask_shape
from eov_jax.weights.export import export
from eov_jax.weights.folder import open_model, save_model
from eov_jax.weights.names import torch_tensors
from eov_jax.weights.verify import jax_stages, make_probe, torch_inputs
from tests.models import FAMILIES, random_params, toy_config, toy_tokenizer
from tests.torch_models import save_stock, stock_model, torch, transformers


def convert(*arguments):
    app(["convert", *map(str, arguments)], standalone_mode=False)


def saved(folder, config, params=None):
    save_model(folder, config, toy_tokenizer(config.family), params or random_params(config))
    return folder


def in_torch(folder):
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, trust_remote_code=True)
    return model, transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=True)


def assert_holds(folder, params):
    found = open_model(folder).weights
    found = found.read(list(found.specs))
    assert found.keys() == params.keys()
    for name, value in params.items():
        assert (found[name].dtype, found[name].tobytes()) == (value.dtype, value.tobytes()), name


@pytest.fixture(scope="module", autouse=True)
def _private_module_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path_factory.mktemp("code"))
        )
        yield


@pytest.fixture(scope="module", params=FAMILIES)
def exported(request, tmp_path_factory):
    """Saved from 8 devices and exported in several shards. Idefics3's positions need resampling."""
    config = toy_config(request.param, windows=WindowConfig(min_side=8, max_side=16, scan_sides=(12,)))
    if request.param == "idefics3":
        config = config.model_copy(update={"pixels": config.pixels.model_copy(update={"max_area": 24 * 24})})
    params, root = random_params(config), tmp_path_factory.mktemp(request.param)
    mesh = make_mesh(MeshConfig(tensor=2), config)
    ours = saved(root / "ours", config, {name: shard_weight(name, x, mesh) for name, x in params.items()})
    (folder := root / "theirs").mkdir()
    export(open_model(ours), folder, shard_bytes=200_000)
    model, processor = in_torch(folder)
    prompter = Prompter(config, toy_tokenizer(config.family))
    return SimpleNamespace(
        config=config,
        params=params,
        ours=ours,
        folder=folder,
        model=model,
        processor=processor,
        prompter=prompter,
    )


def test_the_round_trip_is_bit_identical(exported, tmp_path):
    assert len(list(exported.folder.glob("*.safetensors"))) > 2
    convert(exported.folder, tmp_path / "back", "--to", "orbax")
    assert_holds(tmp_path / "back", exported.params)
    back = open_model(tmp_path / "back")
    assert back.config == exported.config
    assert back.tokenizer.to_str() == exported.prompter.tokenizer.to_str()
    assert (
        back.fingerprint == open_model(exported.ours).fingerprint == open_model(exported.folder).fingerprint
    )


def test_logits_and_gradients_match(exported):
    config, probe = exported.config, make_probe(exported.prompter)
    ids = probe.encoded.ids

    def loss(params):
        logits = jax_stages(config, params, probe)["logits"]
        return -jax.nn.log_softmax(logits)[np.arange(len(ids) - 1), ids[1:]].mean(), logits

    gradients, logits = jax.device_get(jax.jit(jax.grad(loss, has_aux=True))(exported.params))
    inputs = torch_inputs(exported.processor, probe)
    assert inputs["input_ids"][0].tolist() == ids.tolist()
    theirs = exported.model(**inputs).logits[0, :, : config.token_count]
    torch.nn.functional.cross_entropy(theirs[:-1], inputs["input_ids"][0, 1:]).backward()
    np.testing.assert_allclose(logits, theirs.detach(), rtol=0, atol=1e-4)
    weights = dict(exported.model.named_parameters())
    assert weights.keys() == torch_tensors(config).keys()
    for name, tensor in torch_tensors(config).items():
        expected = weights[name].grad.numpy()
        # Softmax ignores a bias on the keys, so that gradient is rounding noise.
        scale = 1.0 if name.endswith("k_proj.bias") else np.abs(expected).max()
        assert np.abs(tensor.join(gradients) - expected).max() < 1e-4 * scale, name


def test_generation_in_a_padded_batch_follows_the_full_forward_pass(exported):
    model, processor, probe = exported.model, exported.processor, make_probe(exported.prompter)
    chats = [
        [
            {
                "role": "user",
                "content": [*({"type": "image", "image": x} for x in stills), {"type": "text", "text": text}],
            }
        ]
        for stills, text in ((probe.stills, "Detect all ships."), (probe.stills[1:], "Why?"), ([], "Hello"))
    ]
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True}
    batch = processor.apply_chat_template(chats, **options)
    output = model.generate(
        **batch, grammar=False, max_new_tokens=3, output_scores=True, return_dict_in_generate=True
    )
    scores = torch.stack(output.scores, dim=1)
    assert scores[..., exported.config.token_count :].isneginf().all()
    for row, chat in enumerate(chats):
        alone = processor.apply_chat_template(chat, **options)
        answer = output.sequences[row : row + 1, -3:-1]
        for key, tail in (
            ("input_ids", answer),
            ("attention_mask", answer * 0 + 1),
            ("mm_token_type_ids", answer * 0),
        ):
            if key in alone:
                alone[key] = torch.cat([alone[key], tail], dim=1)
        logits = model(**alone).logits[0, -3:, : exported.config.token_count].detach()
        np.testing.assert_allclose(scores[row, :, : exported.config.token_count], logits, rtol=0, atol=1e-4)


def test_generation_follows_the_grammar_as_our_engine_does(exported):
    picture, vocabulary = make_probe(exported.prompter).stills[0], exported.prompter.vocabulary
    # A head that knows only spatial tokens, so that nearly every choice is the grammar's.
    table = "decoder.embedding" if exported.config.decoder.tied else "decoder.head"
    params = exported.params | {table: exported.params[table].copy()}
    params[table][: vocabulary.first_id] *= 0.01
    model = in_torch(exported.folder)[0]
    model.get_output_embeddings().weight.data[:] = torch.from_numpy(params[table])
    ours = Model(exported.config, exported.prompter.tokenizer, params).ask(picture, "Where?", max_tokens=40)
    content = [{"type": "image", "image": picture}, {"type": "text", "text": "Where?"}]
    inputs = exported.processor.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True, tokenize=True, return_dict=True
    )
    held, free = (
        tuple(model.generate(**inputs, grammar=grammar, max_new_tokens=40)[0, ours.prompt_tokens :].tolist())
        for grammar in (True, False)
    )
    assert held == ours.tokens != free and set(held) & set(vocabulary.coordinates)


def test_the_processor_gives_our_ids_and_shapes(exported):
    processor, prompter, size = exported.processor, exported.prompter, (50, 30)
    shapes = [
        Shape("ship", "box", (3, 4, 20, 25)),
        mask_shape("oil tank", np.tri(20, 30, dtype=bool), (5, 5)),
    ]
    spelled = processor.spell_shapes(shapes, size)
    picture = prompter.pictures([Panel(size)])[0]
    ours = [
        Message("system", ("Be brief.",)),
        Message("user", ("Look: ", picture, "où est le 3e navire ?")),
        Message("assistant", tuple(shapes)),
        Message("user", (picture, "And here?")),
    ]
    image = {"type": "image", "image": Image.new("RGB", size)}
    theirs = [
        {"role": "system", "content": "Be brief."},
        {
            "role": "user",
            "content": [
                {"type": "text", "text": "Look: "},
                image,
                {"type": "text", "text": ours[1].parts[2]},
            ],
        },
        {"role": "assistant", "content": spelled},
        {"role": "user", "content": [image, {"type": "text", "text": "And here?"}]},
    ]
    inputs = processor.apply_chat_template(
        theirs, add_generation_prompt=True, tokenize=True, return_dict=True
    )
    encoded = prompter.encode(ours, size)
    assert inputs["input_ids"][0].tolist() == encoded.ids.tolist()
    answer = encoded.ids[encoded.supervised]
    found = processor.parse_shapes(processor.decode(answer, skip_special_tokens=True), size)
    expected = prompter.decode(answer, size)[1]
    assert [shape.to_json() for shape in found] == [shape.to_json() for shape in expected]
    assert [shape.label for shape in found] == ["ship", "oil tank"]
    assert np.array_equal(found[1].mask, expected[1].mask)


@pytest.mark.parametrize("mode", ["L", "P", "RGBA", "turned"])
def test_the_processor_reads_a_picture_file_as_we_do(exported, tmp_path, mode):
    noise = np.random.default_rng(0).integers(0, 256, (30, 50, 4), np.uint8)
    noise[:9, :, 3] = 0
    exif = Image.Exif()
    exif[0x0112] = 6 if mode == "turned" else 1
    Image.fromarray(noise).convert("RGB" if mode == "turned" else mode).save(tmp_path / "a.png", exif=exif)
    text = exported.processor.apply_chat_template([{"role": "user", "content": [{"type": "image"}]}])
    ours = open_scene(as_media(tmp_path / "a.png")).read()[0]
    found, expected = (
        exported.processor(image, text)["pixel_values"] for image in (tmp_path / "a.png", ours)
    )
    assert torch.equal(found, expected)


def test_a_model_fine_tuned_in_pytorch_comes_back_and_verifies(exported, tmp_path, capsys):
    model, processor = in_torch(exported.folder)
    model.train().gradient_checkpointing_enable()
    inputs = torch_inputs(processor, make_probe(exported.prompter))
    model(**inputs, labels=inputs["input_ids"], use_cache=False).loss.backward()
    torch.optim.Adam(model.parameters(), lr=1e-2).step()
    model.save_pretrained(tmp_path / "tuned")
    processor.save_pretrained(tmp_path / "tuned")
    for code in (tmp_path / "tuned").glob("*.py"):
        code.write_text("raise SystemExit('code from the source was run')")
    convert(tmp_path / "tuned", tmp_path / "back", "--to", "orbax", "--verify")
    assert re.search(r"^acsa .*^logits .*agree at all", capsys.readouterr().out, re.DOTALL | re.MULTILINE)
    back = open_model(tmp_path / "back")
    assert back.config == exported.config
    for name, value in back.weights.read(
        [name for name in exported.params if name.endswith("kernel")]
    ).items():
        assert not np.array_equal(value, exported.params[name]), name


def test_stock_classes_refuse_an_export_with_additions(exported):
    with pytest.raises(ValueError, match="custom code"):
        transformers.AutoModelForImageTextToText.from_pretrained(exported.folder, trust_remote_code=False)


def test_the_model_cards_example_runs_without_jax_or_us(tmp_path):
    convert(saved(tmp_path / "ours", toy_config()), tmp_path / "theirs", "--to", "torch")
    example = re.search(r"```python\n(.*?)```", (tmp_path / "theirs" / "README.md").read_text(), re.DOTALL)[1]
    Image.new("RGB", (40, 30), "teal").save(tmp_path / "scene.png")
    absent = ["jax", "flax", "eov_jax", "jaxtyping", "pydantic", "einops", "ml_dtypes"]
    script = f"import sys; sys.modules.update(dict.fromkeys({absent}))\n{example.replace('=256', '=4')}"
    environment = os.environ | {"HF_MODULES_CACHE": str(tmp_path / "code"), "HF_HUB_OFFLINE": "1"}
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    assert done.stdout.strip()


@pytest.mark.parametrize(
    ("family", "tensor", "stage"),
    [
        ("qwen3_vl", "model.visual.acsa.output.weight", "acsa"),
        ("idefics3", "model.text_model.layers.1.self_attn.q_proj.weight", "layer 1"),
    ],
)
def test_verify_names_the_stage_of_a_transposed_weight(tmp_path, family, tensor, stage):
    arguments = saved(tmp_path / "ours", toy_config(family)), tmp_path / "theirs", "--to", "torch"
    convert(*arguments)
    tensors = load_file(file := tmp_path / "theirs" / "model.safetensors")
    save_file(tensors | {tensor: tensors[tensor].T.copy()}, file, {"format": "pt"})
    with pytest.raises(EovError, match=f"first differ at: {stage}$"):
        convert(*arguments, "--verify")


def test_verify_passes_on_a_stock_checkpoint(tmp_path, capsys):
    folder = save_stock(stock_model("qwen3_vl", tied=False).to(torch.bfloat16), tmp_path / "stock")
    convert(folder, tmp_path / "ours", "--to", "orbax", "--verify")
    assert "agree at all" in capsys.readouterr().out


@pytest.mark.parametrize("family", FAMILIES)
def test_untrained_additions_export_as_the_stock_architecture(tmp_path, family):
    config = toy_config(family)
    closed = ("acsa.norm.", *(f"deepstack.{index}.down." for index in range(3) if family == "idefics3"))
    params = {name: x * 0 if name.startswith(closed) else x for name, x in random_params(config).items()}
    convert(saved(tmp_path / "ours", config, params), tmp_path / "theirs", "--to", "torch", "--stock")
    model, loading = transformers.AutoModelForImageTextToText.from_pretrained(
        tmp_path / "theirs", trust_remote_code=False, output_loading_info=True
    )
    assert type(model).__module__.startswith("transformers.models.")
    assert not any(loading.values())
    # The stock image processor, from the files written for it, against ours.
    probe = make_probe(Prompter(config, toy_tokenizer(family)))
    inputs = torch_inputs(in_torch(tmp_path / "theirs")[1], probe)
    kind = transformers.Qwen2VLImageProcessorPil if family == "qwen3_vl" else transformers.AutoProcessor
    stock = kind.from_pretrained(tmp_path / "theirs")
    assert type(stock).__module__.startswith("transformers.models.")
    pixels = getattr(stock, "image_processor", stock)(probe.stills, return_tensors="pt")["pixel_values"]
    np.testing.assert_allclose(pixels, inputs["pixel_values"], rtol=0, atol=1e-6)


def test_a_trained_addition_is_dropped_only_by_name(tmp_path):
    arguments = (
        saved(tmp_path / "ours", toy_config("idefics3")),
        tmp_path / "theirs",
        "--to",
        "torch",
        "--stock",
    )
    with pytest.raises(EovError, match="--drop acsa --drop deepstack"):
        convert(*arguments)
    with pytest.raises(EovError, match="trained deepstack"):
        convert(*arguments, "--drop", "acsa")
    assert not (tmp_path / "theirs").exists()
    convert(*arguments, "--drop", "acsa", "--drop", "deepstack", "--dtype", "bfloat16")
    assert json.loads((tmp_path / "theirs" / "config.json").read_text())["model_type"] == "idefics3"
    assert "acsa and deepstack weights were dropped" in (tmp_path / "theirs" / "README.md").read_text()
    kept = random_params(toy_config("idefics3", acsa=False, deepstack=False))
    assert_holds(tmp_path / "theirs", {name: value.astype("bfloat16") for name, value in kept.items()})


def test_a_setting_that_pytorch_cannot_express_is_refused(tmp_path):
    config = toy_config()
    config = config.model_copy(update={"decoder": config.decoder.model_copy(update={"mrope_sections": None})})
    with pytest.raises(EovError, match=r"cannot express decoder\.mrope_sections=None"):
        convert(saved(tmp_path / "ours", config), tmp_path / "theirs", "--to", "torch")
    assert [path.name for path in tmp_path.iterdir()] == ["ours"]
