"""The training loader at the size of `2b`: its start, a resume, how full its rows are, and its speed.

    python -m benchmarks.loader

The sample sets of EOV_SAMPLE_DATA are packed, and repeated to 34 million records. One host reads 32 of the
256 rows. The vocabulary is learned from the data, in place of Qwen's.
"""

import json
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

from benchmarks.processes import EOV, SAMPLE_DATA, call, measure

RECORDS, RESUME_AT, HOST_ROWS = 34_000_000, 30_000_000, 32
SETS = {
    "eurosat": "folder eurosat_rgb/train --sensor optical",
    "nwpu": "coco nwpu_vhr10/train.json --sensor optical",
    "ssdd": "coco ssdd/annotations/train.json --sensor sar",
    "hit_uav": "voc hit_uav/rotate_xml --split train --sensor infrared",
    "captions": "coco ucm_captions/captions.json --sensor optical",
    "rsvqa": "rsvqa rsvqa_lr --split train --sensor optical",
    "levir": "change levir_cd --sensor optical",
    "bigearthnet": "bigearthnet bigearthnet_mm",
}


def loader_of(paths, repeats=1, changes=()):
    """As `eov train 2b` makes it for stage 2."""
    import numpy as np

    from eov_jax.data.sources import Source, open_source
    from eov_jax.prompt.prompter import Prompter
    from eov_jax.sharding.allocator import keep_freed_memory
    from eov_jax.train.corpus import Corpus
    from eov_jax.train.recipe import load_config
    from eov_jax.train.start import starting_model
    from eov_jax.weights.known import QWEN3_VL_2B

    keep_freed_memory()

    class Repeated(Source):
        def __init__(self, path):
            self.once = open_source(path)
            self.name, self.fingerprint = self.once.name, self.once.fingerprint
            self.stages = np.tile(self.once.stages, repeats)

        def describe(self, index):
            return self.once.describe(index % len(self.once))

        def _read(self, index):
            return self.once[index % len(self.once)]

    config = load_config("2b", ["text_tokens=8000", *changes], paths).model_copy(
        update={"architecture": QWEN3_VL_2B}
    )
    with patch("eov_jax.train.corpus.open_source", Repeated):
        corpus = Corpus(config, QWEN3_VL_2B.sensors)
    return corpus.plan(Prompter(*starting_model(config, None, corpus.texts)))[-1].loader


def first_batch(visit, *paths):
    from eov_jax.data.loader import Lane, first_cursors
    from eov_jax.data.rows import stack_rows

    once = sum(sum(json.loads(Path(path, "manifest.json").read_text())["shards"]) for path in paths)
    loader = loader_of(paths, -(-RECORDS // once))
    cursors = first_cursors(loader.rows, int(visit) // loader.rows)
    stack_rows([Lane(loader, number, cursors[number]).next_row() for number in range(HOST_ROWS)])


def print_fill(*paths):
    import numpy as np

    from eov_jax.data.loader import Lane, first_cursors
    from eov_jax.data.rows import count_work

    loader = loader_of(paths)
    lanes = [Lane(loader, number, first_cursors(1)[0]) for number in range(8)]
    _, tokens, _, patches, *_ = np.mean([count_work(lane.next_segments()) for lane in lanes * 40], 0)
    shape = loader.shape
    shares = tokens / shape.tokens, patches / (shape.strips * shape.strip_length)
    print("{}: tokens {:.1%} full, patches {:.1%}".format(shape, *shares))


def print_speed(folder, path):
    """Of distinct 512 px JPEG crops with boxes and masks, each decoded once."""
    import numpy as np
    from PIL import Image

    from eov_jax.data.loader import Lane, first_cursors
    from eov_jax.data.records import write_records
    from eov_jax.data.sources import open_source

    def crops():
        for record in (record for record in open_source(path) if min(record.media[0].size) >= 512):
            inside = tuple(thing for thing in record.objects if max(thing.box) <= 512)
            corner = Image.open(record.media[0].path).convert("RGB").crop((0, 0, 512, 512))
            for quality in range(85, 95):
                corner.save(file := f"{folder}/{record.id}_{quality}.jpg", quality=quality)
                media = record.media[0].model_copy(update={"path": file, "size": (512, 512)})
                yield record.model_copy(update={"media": (media,), "objects": inside})

    write_records(f"{folder}/crops.jsonl", crops())
    for changes in (), ("questions.other_tasks=0", "questions.tasks.detect=1", "questions.tasks.count=1"):
        lane = Lane(loader_of([f"{folder}/crops.jsonl"], changes=changes), 0, first_cursors(1)[0])
        for _ in range(70):  # until the cache of pictures is full, and memory stops growing
            lane.next_row()
        start = time.process_time()
        answers, _, _, patches, *_ = np.sum([lane.next_row().counts for _ in range(100)], 0)
        images = patches / 1024
        rate = images / (time.process_time() - start)
        print(f"{rate:.0f} images a second of CPU, with {answers / images:.0f} questions each")


def main():
    with tempfile.TemporaryDirectory() as folder:
        for name, command in SETS.items():
            measure(
                *EOV, "data", "import", *command.split(), f"--out={folder}/{name}.jsonl", folder=SAMPLE_DATA
            )
            measure(*EOV, "data", "pack", f"{name}.jsonl", f"--out={name}", folder=folder)
        paths = [f"{folder}/{name}" for name in SETS]
        for visit in (0, RESUME_AT):
            usage = call("loader", "first_batch", visit, *paths)
            print(
                f"The first batch from record {visit:,}: {usage.seconds:.1f} s, peak {usage.peak_gb:.1f} GB"
            )
        print(call("loader", "print_fill", *paths).output, end="")
        print(call("loader", "print_speed", folder, f"{folder}/nwpu.jsonl").output, end="")


if __name__ == "__main__":
    main()
