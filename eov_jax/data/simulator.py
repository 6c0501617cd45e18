"""Seeded, labelled toy scenes for every sensor. They exercise the method, no more."""

from pathlib import Path
from typing import NamedTuple, get_args

import numpy as np
from jaxtyping import UInt8

from eov_jax.config import Modality, Sensor
from eov_jax.data import simulator_art as art
from eov_jax.data.records import LabelMap, Object, Record
from eov_jax.data.tasks.dice import Dice
from eov_jax.data.tasks.words import words
from eov_jax.sensors.media import Media

SIMULATED: tuple[Modality, ...] = get_args(Modality)
SCENES = ("desert", "farmland", "forest", "water")
OBJECTS = ("airplane", "building", "ship", "storage_tank")
BANDS = ("B02", "B03", "B04", "B08", "B11", "B12")
SIDE = 64
FRAMES, FPS, SPEED = 4, 2.0, 2  # the last in pixels a frame

_VEHICLES = ("airplane", "ship")
_HEADINGS = {"left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}

Codes = UInt8[np.ndarray, "side side"]


class _Placed(NamedTuple):
    label: str
    sprite: art.Sprite
    x: int
    y: int
    room: int  # kept clear around it

    def box(self, room: int = 0) -> tuple[int, int, int, int]:
        height, width = self.sprite.mask.shape
        return self.x - room, self.y - room, self.x + width + room, self.y + height + room

    def as_object(self) -> Object:
        outline = np.add(self.sprite.outline, (self.x, self.y)).ravel().tolist()
        return Object(label=self.label, box=self.box(), polygons=(outline,))


def simulate(modality: Modality, seed: int, index: int) -> Record:
    """One scene, with its pixels in memory. Objects are labelled at the first date or frame."""
    dice = Dice(np.random.default_rng([seed, SIMULATED.index(modality), index]))
    scene = dice.pick(SCENES)
    ground = np.rot90(_cut(art.texture(scene), dice), dice.pick(range(4)))
    labels = dice.shuffled(OBJECTS)[: dice.pick((1, 2, 3))]
    if dice.sometimes(0.15):
        labels[-1] = labels[0]
    if modality == "video":  # the first one moves
        labels.sort(key=lambda label: label not in _VEHICLES)
        labels[0] = labels[0] if labels[0] in _VEHICLES else dice.pick(_VEHICLES)
    placed: list[_Placed] = []
    for label in labels:
        moves = modality == "video" and not placed
        placed += _place(label, placed, dice, range(14, 29), room=SPEED * (FRAMES - 1) if moves else 0)
    codes = _paint(ground, placed)

    change_map, captions = None, []
    if modality == "temporal":
        cleared = [] if dice.sometimes(0.15) else _place("clearing", placed, dice, range(14, 21))
        later = _paint(codes, cleared)
        media = [_sense("optical", codes, dice, "2020-06-01"), _sense("optical", later, dice, "2024-06-01")]
        change_map = LabelMap(media=Media(content=(later != codes).astype(np.uint8)), classes={1: "clearing"})
    elif modality == "video":
        mover, (heading, (dx, dy)) = placed[0], dice.pick(list(_HEADINGS.items()))
        path = [mover._replace(x=mover.x + SPEED * t * dx, y=mover.y + SPEED * t * dy) for t in range(FRAMES)]
        frames = art.palette("optical").take([_paint(ground, [step, *placed[1:]]) for step in path], axis=0)
        media = [Media(content=frames, sensor="optical", size=(SIDE, SIDE), fps=FPS)]
        alone = sum(one.label == mover.label for one in placed) == 1
        captions = [f"{'The' if alone else 'One'} {words(mover.label)} moves {heading}."]
    elif modality == "fusion":
        media = [_sense("optical", codes, dice), _sense("sar", codes, dice)]
    else:
        media = [_sense(modality, codes, dice)]
    return Record(
        id=f"{seed}-{index}",
        dataset=f"simulated_{modality}",
        media=tuple(media),
        labels=(scene,),
        label_choices=SCENES,
        objects=tuple(one.as_object() for one in placed),
        classes=OBJECTS,
        change_map=change_map,
        captions=tuple(captions),
    )


def _cut(bank: np.ndarray, dice: Dice) -> np.ndarray:
    x, y = dice.pick(range(art.BANK - SIDE)), dice.pick(range(art.BANK - SIDE))
    return bank[y : y + SIDE, x : x + SIDE]


def _place(label: str, placed: list[_Placed], dice: Dice, sides: range, room: int = 0) -> list[_Placed]:
    """An object clear of the others; none if the scene is too full. The first always fits."""
    sprite = art.sprite(label, dice.pick(sides), dice.pick(range(art.HEADINGS)))
    taken = [one.box(one.room + 1) for one in placed]
    height, width = sprite.mask.shape
    for _ in range(30):
        x, y = (dice.pick(range(room, SIDE - room - length + 1)) for length in (width, height))
        if not any(x < x2 and x1 < x + width and y < y2 and y1 < y + height for x1, y1, x2, y2 in taken):
            return [_Placed(label, sprite, x, y, room)]
    return []


def _paint(ground: Codes, placed: list[_Placed]) -> Codes:
    codes = ground.copy()
    for one in placed:
        x1, y1, x2, y2 = one.box()
        np.copyto(codes[y1:y2, x1:x2], one.sprite.codes, where=one.sprite.mask)
    return codes


def _sense(sensor: Sensor, codes: Codes, dice: Dice, date: str | None = None) -> Media:
    pixels, size = art.palette(sensor).take(codes, axis=0), (SIDE, SIDE)
    if sensor == "sar":
        return Media(content=pixels * _cut(art.speckle(), dice), sensor=sensor, size=size, units="power")
    if sensor == "multispectral":
        return Media(content=pixels, sensor=sensor, size=size, bands=BANDS, units="reflectance")
    return Media(content=pixels, sensor=sensor, size=size, date=date)


def write_simulated(folder: str | Path, count: int, seed: int) -> list[Path]:
    """Writes `count` scenes of each modality as lossless files, and returns one JSON-lines file for each."""
    from eov_jax.data.records import write_records

    paths = []
    for modality in SIMULATED:
        paths.append(Path(folder) / f"simulated_{modality}.jsonl")
        paths[-1].with_suffix("").mkdir(parents=True, exist_ok=True)
        records = (simulate(modality, seed, index) for index in range(count))
        write_records(paths[-1], (_saved(record, paths[-1].with_suffix("").absolute()) for record in records))
    return paths


def _saved(record: Record, folder: Path) -> Record:
    media = tuple(_save(one, folder / f"{record.id}_{index}") for index, one in enumerate(record.media))
    if change := record.change_map:
        change = change.model_copy(update={"media": _save(change.media, folder / f"{record.id}_change")})
    return record.model_copy(update={"media": media, "change_map": change})


def _save(media: Media, stem: Path) -> Media:
    pixels = media.content
    if media.fps:
        import av

        with av.open(path := f"{stem}.mp4", "w") as container:
            stream = container.add_stream("libx264rgb", rate=int(media.fps), options={"crf": "0"})
            stream.width, stream.height, stream.pix_fmt = SIDE, SIDE, "rgb24"
            for frame in (*(av.VideoFrame.from_ndarray(one, "rgb24") for one in pixels), None):
                container.mux(stream.encode(frame))
    elif pixels.dtype == np.uint8:
        from PIL import Image

        Image.fromarray(pixels).save(path := f"{stem}.png")
    else:
        import warnings

        import rasterio

        bands = np.atleast_3d(pixels).transpose(2, 0, 1)
        with (
            warnings.catch_warnings(action="ignore", category=rasterio.errors.NotGeoreferencedWarning),
            rasterio.open(
                path := f"{stem}.tif", "w", "GTiff", SIDE, SIDE, len(bands), dtype="float32"
            ) as file,
        ):
            file.write(bands)
    return media.model_copy(update={"path": path, "content": None, "fps": None})
