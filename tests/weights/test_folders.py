"""Model folders, and Hugging Face folders as they come, sound or not. None of this needs PyTorch."""

import json
import shutil
import socket
import subprocess
import sys

import numpy as np
import pytest
from etils import epath
from orbax.checkpoint import v1 as ocp
from safetensors.numpy import load_file, save_file

from eov_jax.config import MeshConfig
from eov_jax.errors import EovError
from eov_jax.sharding.mesh import make_mesh, single_device_mesh
from eov_jax.sharding.rules import weight_sharding
from eov_jax.weights import folder as folders
from eov_jax.weights.convert import to_orbax, to_torch
from eov_jax.weights.export import export
from eov_jax.weights.folder import copy_model, describe_model, open_model, save_model
from tests.models import random_params, toy_config, toy_tokenizer

CONFIG = toy_config(acsa=False)
PARAMS = random_params(CONFIG)
NORM = "model.language_model.norm.weight"
EMBEDDING = "model.language_model.embed_tokens.weight"


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    root = tmp_path_factory.mktemp("originals")
    save_model(root / "ours", CONFIG, toy_tokenizer(), PARAMS)
    to_torch(open_model(root / "ours"), root / "theirs")
    return root


@pytest.fixture
def ours(originals, tmp_path):
    return shutil.copytree(originals / "ours", tmp_path / "run" / "model")


@pytest.fixture
def theirs(originals, tmp_path):
    return shutil.copytree(originals / "theirs", tmp_path / "theirs")


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def edit_tensors(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def snapshot(folder):
    return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in folder.rglob("*")}


def assert_loads(model, params=PARAMS):
    loaded = model.load(single_device_mesh())
    assert loaded.keys() == params.keys()
    assert all(np.array_equal(loaded[name], params[name]) for name in params)


@pytest.mark.parametrize("kind", ["ours", "theirs"])
def test_weights_load_into_their_shards_and_no_file_changes(originals, kind):
    before, mesh = snapshot(originals), make_mesh(MeshConfig(tensor=2), CONFIG)
    model = open_model(originals / kind)
    for name, value in model.load(mesh).items():
        assert value.sharding == weight_sharding(name, value.shape, mesh)
        assert np.array_equal(value, PARAMS[name])
    (name, value), *others = model.load(mesh, "bfloat16", ["encoder.blocks.1.key.kernel"]).items()
    assert not others
    assert np.asarray(value).tobytes() == PARAMS[name].astype("bfloat16").tobytes()
    assert snapshot(originals) == before


def test_a_work_folder_and_a_training_checkpoint_open(ours):
    assert open_model(ours.parent).config == CONFIG
    checkpoints = epath.Path(ours.parent / "checkpoints")
    describe_model(checkpoints, CONFIG, toy_tokenizer())
    ocp.save_checkpointables(checkpoints / "20", {"params": PARAMS, "other": {"count": np.ones(1)}})
    assert_loads(open_model(checkpoints / "20"))
    assert open_model(checkpoints / "20").fingerprint == open_model(ours).fingerprint
    shutil.rmtree(ours)
    with pytest.raises(EovError, match="has no model yet"):
        open_model(ours.parent)


def test_an_interrupted_save_does_not_open_and_is_written_again(ours, monkeypatch):
    first, params = open_model(ours).fingerprint, random_params(CONFIG, seed=1)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(folders, "describe_model", lambda *_: 1 / 0)
        save_model(ours, CONFIG, toy_tokenizer(), params)
    with pytest.raises(EovError, match="is incomplete"):
        open_model(ours.parent)
    save_model(ours, CONFIG, toy_tokenizer(), params)
    assert_loads(open_model(ours), params)
    assert open_model(ours).fingerprint != first


def test_saving_refuses_a_foreign_folder_and_weights_that_do_not_fit(tmp_path):
    (tmp_path / "weights").mkdir()
    with pytest.raises(EovError, match="not a model folder"):
        save_model(tmp_path, CONFIG, toy_tokenizer(), PARAMS)
    with pytest.raises(EovError, match=r"missing: acsa\."):
        save_model(tmp_path / "new", toy_config(), toy_tokenizer(), PARAMS)
    assert [path.name for path in tmp_path.iterdir()] == ["weights"]


def test_two_hosts_save_one_model(originals, tmp_path):
    script = """
import sys, jax
jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]), cluster_detection_method="deactivate")
from eov_jax.config import MeshConfig
from eov_jax.sharding.mesh import make_mesh
from eov_jax.weights.folder import open_model, save_model
model = open_model(sys.argv[3])
params = model.load(make_mesh(MeshConfig(), model.config))
assert not params["decoder.embedding"].is_fully_addressable
save_model(sys.argv[4], model.config, model.tokenizer, params)
"""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    shutil.copytree(originals / "ours", tmp_path / "model")  # to be replaced
    environment = {"JAX_PLATFORMS": "cpu", "JAX_CPU_COLLECTIVES_IMPLEMENTATION": "gloo"}
    hosts = [
        subprocess.Popen(
            [sys.executable, "-c", script, address, host, originals / "ours", tmp_path / "model"],
            env=environment,
        )
        for host in "01"
    ]
    try:
        assert [host.wait(300) for host in hosts] == [0, 0]
    finally:
        for host in hosts:
            host.kill()
    assert_loads(open_model(tmp_path / "model"))
    assert open_model(tmp_path / "model").fingerprint == open_model(originals / "ours").fingerprint


def test_both_ways_hold_one_shard_at_a_time(theirs, tmp_path, monkeypatch):
    model, sizes, limit = open_model(theirs), [], PARAMS["decoder.embedding"].nbytes
    read = model.weights.read

    def counting(names):
        sizes.append(sum(PARAMS[name].nbytes for name in names))
        return read(names)

    monkeypatch.setattr(model.weights, "read", counting)
    copy_model(model, tmp_path / "ours", limit)
    (tmp_path / "again").mkdir()
    export(model, tmp_path / "again", shard_bytes=limit)
    assert max(sizes) <= limit < sum(sizes) / 4
    assert_loads(open_model(tmp_path / "ours"))
    assert_loads(open_model(tmp_path / "again"))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_any_float_type_is_kept(theirs, tmp_path, dtype):
    edit_tensors(theirs, lambda x: x.update({name: (x[name].astype(float) / 3).astype(dtype) for name in x}))
    to_orbax(open_model(theirs), tmp_path / "ours")
    to_torch(open_model(tmp_path / "ours"), tmp_path / "back")
    assert (tmp_path / "back/model.safetensors").read_bytes()[-9999:] == (
        theirs / "model.safetensors"
    ).read_bytes()[-9999:]
    assert open_model(tmp_path / "back").fingerprint == open_model(theirs).fingerprint
    expected = {name: (x.astype(float) / 3).astype(dtype).astype(np.float32) for name, x in PARAMS.items()}
    assert_loads(open_model(tmp_path / "ours"), expected)


def test_other_spellings_of_a_checkpoint_open_alike(theirs):
    def respell(config):
        text = config["text_config"]
        text["rope_parameters"] = text.pop("rope_scaling") | {"rope_theta": text.pop("rope_theta")}
        del config["tie_word_embeddings"], config["vision_config"]["rope_parameters"]

    edit_json(theirs / "config.json", respell)
    edit_tensors(theirs, lambda tensors: tensors.update({"lm_head.weight": tensors[EMBEDDING].copy()}))
    (theirs / "processor_config.json").unlink()
    for path in theirs.glob("*.json"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert open_model(theirs).config == CONFIG
    assert_loads(open_model(theirs))


def in_config(change):
    return lambda folder: edit_json(folder / "config.json", change)


def in_tensors(change):
    return lambda folder: edit_tensors(folder, change)


def truncate(path):
    path.write_bytes(path.read_bytes()[:-100])


def point_outside(folder):
    (folder / "model.safetensors").rename(folder.parent / "outside.safetensors")
    index = {"weight_map": {NORM: "../outside.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


FAULTS = {
    f"missing: {NORM}": in_tensors(lambda x: x.pop(NORM)),
    "unexpected: lora.weight": in_tensors(lambda x: x.update({"lora.weight": x[NORM].copy()})),
    rf"misshapen: {NORM} is \[31\], not \[32\]": in_tensors(lambda x: x.update({NORM: x[NORM][1:]})),
    f"{NORM} has type I8": in_tensors(lambda x: x.update({NORM: x[NORM].astype(np.int8)})),
    "lm_head.weight differs": in_tensors(lambda x: x.update({"lm_head.weight": x[EMBEDDING] + 1})),
    "missing: lm_head.weight": in_config(lambda c: c.update(tie_word_embeddings=False)),
    "model.safetensors is truncated": lambda folder: truncate(folder / "model.safetensors"),
    "config.json is not valid JSON": lambda folder: truncate(folder / "config.json"),
    "tokenizer.json is not a tokenizer": lambda folder: truncate(folder / "tokenizer.json"),
    "tokenizer.json is missing": lambda folder: (folder / "tokenizer.json").unlink(),
    "lacks the model's spatial tokens": lambda folder: toy_tokenizer(slis=False).save(
        f"{folder}/tokenizer.json"
    ),
    "pickles": lambda folder: (folder / "model.safetensors").rename(folder / "pytorch_model.bin"),
    "not a file in that folder": point_outside,
    "architecture 'qwen2_5_vl' is not supported": in_config(lambda c: c.update(model_type="qwen2_5_vl")),
    "quantization_config": in_config(lambda c: c.update(quantization_config={"quant_method": "fp8"})),
    "rope_type is 'yarn'": in_config(lambda c: c["text_config"]["rope_scaling"].update(rope_type="yarn")),
    "hidden_act is 'relu'": in_config(lambda c: c["vision_config"].update(hidden_act="relu")),
    "lacks 'vision_config'": in_config(lambda c: c.pop("vision_config")),
    "decoder.width": in_config(lambda c: c["text_config"].update(hidden_size="wide")),
    "over 1024 layers": in_config(lambda c: c["text_config"].update(num_hidden_layers=10**9)),
    "image_token_id is 7": in_config(lambda c: c.update(image_token_id=7)),
    "format version 99": in_config(lambda c: c["eov"].update(version=99)),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_bad_checkpoint_is_an_error_by_name(theirs, message):
    FAULTS[message](theirs)
    with pytest.raises(EovError, match=message) as raised:
        open_model(theirs)
    assert str(theirs) in str(raised.value)


def test_a_damaged_model_folder_is_an_error_and_leaves_no_output(ours, tmp_path):
    largest = max((path for path in ours.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:1000])
    for conversion in (to_torch, to_orbax):
        with pytest.raises(EovError, match="cannot read the weights in"):
            conversion(open_model(ours), tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["run"]
    edit_json(ours / "eov.json", lambda content: content.update(version=99))
    with pytest.raises(EovError, match="format version 99"):
        open_model(ours)


def test_a_changed_byte_is_caught_on_conversion(ours, tmp_path):
    marker = PARAMS["decoder.embedding"].tobytes()[:16]
    (file,) = (path for path in ours.rglob("*") if path.is_file() and marker in path.read_bytes())
    file.write_bytes(file.read_bytes().replace(marker, marker[::-1]))
    for conversion in (to_torch, to_orbax):
        with pytest.raises(EovError, match="damaged"):
            conversion(open_model(ours), tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_a_destination_is_never_overwritten(ours, theirs):
    before = snapshot(ours.parent.parent)
    for conversion, destination in ((to_torch, theirs), (to_orbax, ours), (to_orbax, ours / "eov.json")):
        with pytest.raises(EovError, match="already exists"):
            conversion(open_model(ours), destination)
    assert snapshot(ours.parent.parent) == before


def test_only_a_name_that_cannot_be_a_path_goes_to_the_hub(theirs, monkeypatch):
    def download(name, allow_patterns):
        if name != "owner/model":
            raise ConnectionError("no route")
        return theirs

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    monkeypatch.chdir(theirs.parent)
    assert open_model("owner/model").config == CONFIG
    with pytest.raises(EovError, match="Hub did not give it: no route"):
        open_model("owner/other")
    with pytest.raises(EovError, match="theirs/typo does not exist"):
        open_model("theirs/typo")


def test_relative_paths_save_open_and_convert(ours, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = open_model(ours)
    save_model("runs/saved", model.config, model.tokenizer, PARAMS)
    to_orbax(open_model("runs/saved"), "copy")
    assert open_model("copy").fingerprint == model.fingerprint
