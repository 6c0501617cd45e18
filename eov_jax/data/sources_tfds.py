"""A prepared TFDS data set in ArrayRecord format, read without TensorFlow and without the network."""

import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from etils import epath

from eov_jax.data.importers.chats import plain_turn
from eov_jax.data.importers.geometry import in_pixels
from eov_jax.data.importers.text import expecting
from eov_jax.data.records import Object, Record, Turn
from eov_jax.data.sources import Source, stage_bits
from eov_jax.errors import EovError
from eov_jax.sensors.media import Media
from eov_jax.sensors.scene import open_scene
from eov_jax.slis.shapes import Size

_FEATURES = (
    "an encoded `image`, with any of `label`, `labels`, `objects` (bbox, label), `captions`, "
    "`question` and `answer`, or `conversations` (from, value)"
)


class Tfds(Source):
    def __init__(self, folder: epath.Path, split: str = "train", sensor: Any = None) -> None:
        import tensorflow_datasets as tfds

        self.place, self.sensor = f"{folder}:split={split}", sensor
        with expecting("a prepared TFDS data set and one of its splits", self.place):
            builder = tfds.builder_from_directory(folder)
            info = builder.info
            if "array_record" not in {kind.value for kind in info.available_file_formats()}:
                raise ValueError(
                    'its files allow no random access: prepare it with file_format="array_record"'
                )
            self._examples = builder.as_data_source(
                split, deserialize_method=tfds.decode.DeserializeMethod.RAW_BYTES
            )
        self.name, features = info.name, dict(info.features.items())
        scene, objects = features.get("label", features.get("labels")), features.get("objects")
        self._choices = tuple(getattr(scene, "names", ()))
        self._multi_label = isinstance(scene, tfds.features.Sequence)
        self._classes = tuple(objects["label"].names) if objects is not None and "label" in objects else None
        self.stages = np.zeros(len(self._examples), np.uint8)
        if not len(self):
            raise EovError(f"{self.place} holds no records")
        self.stages[:] = stage_bits(self[0])
        # Reading every example would take too long, so their description and a sample stand for them.
        digest = hashlib.sha256((folder / "dataset_info.json").read_bytes() + f"{split} {sensor}".encode())
        for index in range(0, len(self), len(self) // 16 + 1):
            digest.update(self._examples[index])
        self.fingerprint = digest.hexdigest()

    def describe(self, index: int) -> str:
        return f"{self.place}[{index}]"

    def _read(self, index: int) -> Record:
        from tensorflow_datasets.proto import tf_example_pb2

        stored = tf_example_pb2.Example.FromString(self._examples[index]).features.feature
        values = {key: getattr(f, f.WhichOneof("kind") or "bytes_list").value for key, f in stored.items()}

        def texts(*keys: str) -> list[str]:
            return [text.decode() for key in keys for text in values.get(key, ())]

        with expecting(_FEATURES, self.describe(index)):
            (image,) = values["image"]
            media = Media(path=f"{self.name}[{index}]", content=image, sensor=self.sensor)
            size = open_scene([media]).size
            chats = [
                [("user", question), ("assistant", answer)]
                for question, answer in zip(texts("question"), texts("answer"), strict=True)
            ]
            chats.append(list(zip(texts("conversations/from"), texts("conversations/value"), strict=True)))
            turns: Any = [[plain_turn(*turn) for turn in chat] for chat in chats if chat]
            numbers = values.get("label") or values.get("labels") or ()
            record = Record(
                id=str(index),
                dataset=self.name,
                media=(media.model_copy(update={"size": size}),),
                labels=tuple(self._choices[number] for number in numbers if number >= 0),
                multi_label=self._multi_label,
                label_choices=self._choices,
                objects=tuple(self._objects(values, size)),
                classes=self._classes,
                captions=tuple(texts("caption", "captions", "captions/text")),
                conversations=tuple(
                    tuple(Turn(role=role, content=text) for role, text in chat) for chat in turns
                ),
            )
            if not (record.label_choices or record.classes or record.captions or record.conversations):
                raise ValueError(f"it has only the features {sorted(values)}")
            return record

    def _objects(self, values: dict[str, Any], size: Size) -> Iterator[Object]:
        boxes = np.reshape(values.get("objects/bbox", ()), (-1, 4)).tolist()
        crowds = values.get("objects/is_crowd", [0] * len(boxes))
        for (y1, x1, y2, x2), number, crowd in zip(
            boxes, values.get("objects/label", ()), crowds, strict=True
        ):
            box: Any = in_pixels((x1, y1, x2, y2), size)
            yield Object(label=(self._classes or ())[number], box=box, crowd=crowd)
