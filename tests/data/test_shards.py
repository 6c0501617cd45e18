import json
import os
import pickle
import shutil
from contextlib import closing
from itertools import islice

import jax
import numpy as np
import pytest

from eov_jax.config import QuestionConfig, SensorRecipe
from eov_jax.data import shards
from eov_jax.data.loader import Loader, first_cursors
from eov_jax.data.packing import RowShape
from eov_jax.data.simulator import write_simulated
from eov_jax.data.sources import open_source
from eov_jax.data.stream import Share, Stream
from eov_jax.errors import EovError
from eov_jax.prompt.prompter import Prompter
from tests.label_files import picture, write, write_lines
from tests.models import toy_config, toy_tokenizer


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr(shards, "SHARD_RECORDS", 3)


@pytest.fixture
def source(tmp_path):
    rows = [
        {"media": [{"path": picture(tmp_path / f"{n}.png").name, "sensor": sensor}], "labels": ["a"]}
        for n, sensor in enumerate(["natural", "optical", "sar", "sar"] * 2)
    ]
    return open_source(write_lines(tmp_path / "set.jsonl", rows))


def batches(source):
    prompter = Prompter(toy_config(), toy_tokenizer())
    stream = Stream([Share(source, source.indices(2))], QuestionConfig(other_tasks=0.2), SensorRecipe(), [0])
    loader = Loader(stream, prompter, RowShape(2048, 16, prompter.strip_length), rows=2)
    with closing(loader.batches(range(2), first_cursors(2))) as stream_of_batches:
        return jax.tree.leaves(list(islice(stream_of_batches, 4)))


def test_shards_give_the_batches_of_the_json_after_its_files_are_gone(tmp_path):
    files = write_simulated(tmp_path / "plain", 2, seed=0)
    plain = open_source(write(files[0].with_name("all.jsonl"), "".join(file.read_text() for file in files)))
    expected, records = batches(plain), [record.to_json() for record in plain]
    shards.pack(plain, tmp_path / "packed")
    shutil.rmtree(tmp_path / "plain")
    packed = pickle.loads(pickle.dumps(open_source(shutil.move(tmp_path / "packed", tmp_path / "moved"))))
    assert (packed.name, packed.fingerprint) == (plain.name, plain.fingerprint)
    assert [record.to_json() for record in packed] == records
    assert [list(packed.indices(stage)) for stage in (1, 2)] == [
        list(plain.indices(stage)) for stage in (1, 2)
    ]
    for actual, wanted in zip(batches(packed), expected, strict=True):
        np.testing.assert_array_equal(actual, wanted)


def test_packing_resumes_and_keeps_finished_shards(tmp_path, source):
    out = tmp_path / "packed"
    (tmp_path / "7.png").unlink()
    with pytest.raises(EovError, match=r"set.jsonl:8: .*7.png"):
        shards.pack(source, out, workers=1)
    with pytest.raises(EovError, match="partly packed"):
        open_source(out)
    finished = {file: file.stat().st_ino for file in out.glob("*.array_record")}
    write(out / ".records-00002.killed.partial", "half"), picture(tmp_path / "7.png")
    shards.pack(source, out)
    assert len(finished) == 2 and all(file.stat().st_ino == inode for file, inode in finished.items())
    assert len(os.listdir(out)) == 4
    contents = [record.media[0].content for record in open_source(out)]
    assert contents == [(tmp_path / f"{n}.png").read_bytes() for n in range(8)]


def test_a_folder_of_other_things_is_never_written_to(tmp_path, source):
    with pytest.raises(EovError, match="other files"):
        shards.pack(source, tmp_path)
    shards.pack(source, tmp_path / "packed")
    other = open_source(write_lines(tmp_path / "set.jsonl", [{"media": [{"path": "0.png"}]}]))
    with pytest.raises(EovError, match="other records"):
        shards.pack(other, tmp_path / "packed")


def test_damage_and_later_versions_are_named(tmp_path, source):
    shards.pack(source, out := tmp_path / "packed")
    first, second, _ = sorted(out.glob("*.array_record"))
    second.write_bytes(second.read_bytes()[:1000])
    assert open_source(out)[0].id == "0"  # opening reads no shard
    with pytest.raises(EovError, match=r"packed\[3\]: its shard cannot be read"):
        open_source(out)[3]
    first.unlink()
    with pytest.raises(EovError, match=first.name):
        open_source(out)
    write(out / "manifest.json", json.loads((out / "manifest.json").read_text()) | {"version": 2})
    with pytest.raises(EovError, match="upgrade"):
        open_source(out)


def test_a_rasters_sidecars_travel_with_it(tmp_path):
    picture(tmp_path / "a.tif"), write(tmp_path / "a.tfw", "2\n0\n0\n-2\n0\n0\n")
    source = open_source(write_lines(tmp_path / "set.jsonl", [{"media": [{"path": "a.tif"}]}]))
    shards.pack(source, tmp_path / "packed")
    assert set(open_source(tmp_path / "packed")[0].media[0].content) == {"a.tif", "a.tfw"}
