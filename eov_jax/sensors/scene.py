"""A scene: all the media of one input, as named panels on one grid."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from eov_jax.config import Modality, Sensor, SensorRecipe
from eov_jax.errors import EovError
from eov_jax.prompt.messages import Panel
from eov_jax.sensors import bands
from eov_jax.sensors.layers import Layer, open_layers
from eov_jax.sensors.media import PICTURE_SUFFIXES, VIDEO_SUFFIXES, Limits, Media, natural_order
from eov_jax.slis.shapes import Size, Window

if TYPE_CHECKING:
    from eov_jax.sensors.georeference import Georeference
    from eov_jax.sensors.tones import Pixels

READ_AREA = 4096 * 4096  # a larger read is reduced to this many pixels
_DEFAULT_RECIPE, _DEFAULT_LIMITS = SensorRecipe(), Limits()


class Scene:
    """Coordinates refer to the first medium given, wherever date order puts its panels. Thread-safe."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        self._first = layers[0] if layers else None
        self.name = layers[0].media.name if layers else ""
        self.size: Size = layers[0].size if layers else (1, 1)
        self.media = tuple(layer.media for layer in layers)
        is_video = any(layer.panels[0].seconds is not None for layer in layers)
        self.modality = _modality([layer.sensor for layer in layers], is_video)
        named = _in_order([*layers[:1], *(_on_grid(layer, layers[0]) for layer in layers[1:])])
        self._layers = [layer for layer, _ in named]
        self.panels: tuple[Panel, ...] = tuple(panel for _, panels in named for panel in panels)
        if len(self.panels) == 1 and self.panels[0].name:
            self.panels = (replace(self.panels[0], name=""),)
        before = self._layers[: self._layers.index(layers[0])] if layers else []
        self.first_panel = sum(len(layer.panels) for layer in before)  # the one to draw shapes on

    @property
    def georeference(self) -> "Georeference | None":
        return self._first.georeference if self._first else None

    @property
    def has_one_grid(self) -> bool:
        """Whether windows can be read. Unrelated pictures of unequal sizes are only read whole."""
        return all(layer.size == self.size for layer in self._layers)

    def read(self, window: Window | None = None) -> "list[Pixels]":
        """RGB for each panel, black where there is no data. They are shared: do not write to them."""
        if window is not None:
            self._check(window)
        pictures = []
        for layer in self._layers:
            x1, y1, x2, y2 = window or (0, 0, *layer.size)
            factor = min(1, math.sqrt(READ_AREA / ((x2 - x1) * (y2 - y1))))
            size = max(1, int((x2 - x1) * factor)), max(1, int((y2 - y1) * factor))
            pictures += layer.read((x1, y1, x2, y2), size)
        return pictures

    def _check(self, window: Window) -> None:
        (x1, y1, x2, y2), (width, height) = window, self.size
        if not self.has_one_grid:
            sizes = ", ".join(
                f"{layer.media.name} is {layer.size[0]} x {layer.size[1]}" for layer in self._layers
            )
            raise EovError(f"windows need inputs of one size, or with georeferences: {sizes}")
        if not (0 <= x1 < x2 <= width and 0 <= y1 < y2 <= height):
            raise EovError(f"window {window} is not within {self.name}, which is {width} x {height} pixels")


def open_scene(
    media: Sequence[Media], recipe: SensorRecipe = _DEFAULT_RECIPE, limits: Limits = _DEFAULT_LIMITS
) -> Scene:
    """Reads headers only, and nothing at all of a plain picture whose `size` is given."""
    return Scene(open_layers(media, recipe, limits))


def modality_of(media: Sequence[Media]) -> Modality:
    """The kind of input, from the descriptions alone."""
    is_video = any(m.fps or m.seconds is not None or m.suffix in VIDEO_SUFFIXES for m in media)
    sensors: list[Sensor | None] = []
    in_layer: list[str] = []
    for medium in media:
        names = _band_names(medium)
        sensor = medium.sensor or (bands.sensor_of(names) if names else None)
        if len(names) == 1 and in_layer and names[0] not in in_layer and sensor == sensors[-1]:
            in_layer += names  # one more file of the same image
        else:
            sensors.append(sensor)
            in_layer = names if len(names) == 1 and names[0] not in bands.PRESETS else []
    return _modality(sensors, is_video)


def _band_names(media: Media) -> list[str]:
    if media.bands:
        return [
            name if name in bands.PRESETS else bands.standard_name(name.split("=")[0]) for name in media.bands
        ]
    name = "" if media.suffix in PICTURE_SUFFIXES else bands.name_in_path(media.path)
    return [name] if name else []


def _modality(sensors: Sequence[Sensor | None], is_video: bool) -> Modality:
    if is_video:
        return "video"
    distinct = {sensor or "optical" for sensor in sensors}
    if len(distinct) > 1:
        return "fusion"
    if distinct <= {"natural"}:
        return "natural"
    return "temporal" if len(sensors) > 1 else sensors[0] or "optical"


def _on_grid(layer: Layer, first: Layer) -> Layer:
    if not (first.georeference and layer.georeference):
        return layer
    from eov_jax.sensors.alignment import AlignedLayer, warp_between

    warp = warp_between(layer.georeference, first.georeference)
    return AlignedLayer(layer, first, warp) if warp else layer


def _in_order(layers: list[Layer]) -> list[tuple[Layer, tuple[Panel, ...]]]:
    """Each layer with its panels, named by whatever tells them apart: sensor, date and bands."""
    if len(layers) <= 1:
        return [(layer, layer.panels) for layer in layers]
    if all(layer.media.seconds is not None for layer in layers):
        if any(layer.size != layers[0].size or len(layer.panels) > 1 for layer in layers):
            raise EovError(f"{layers[0].media.name}: a video's frames are of one size, and one panel each")
        frames = sorted(layers, key=lambda layer: layer.media.seconds or 0)
        return [(layer, (Panel(layer.size, seconds=layer.media.seconds),)) for layer in frames]
    sensors = {layer.sensor or "optical" for layer in layers}
    repeats = len(sensors) < len(layers)
    dates = [layer.date if repeats else layer.media.date for layer in layers]
    times = [f"Image {number}" if repeats else "" for number in range(1, len(layers) + 1)]
    if all(dates) and len(set(dates)) > 1:
        layers = sorted(layers, key=lambda layer: natural_order(layer.date or ""))
        days = [(layer.date or "")[:10] for layer in layers]
        times = days if len(set(days)) == len(set(dates)) else [layer.date or "" for layer in layers]
    named = []
    for layer, time in zip(layers, times, strict=True):
        sensor = (layer.sensor or "optical").replace("sar", "SAR") if len(sensors) > 1 else ""
        titles = [panel.name if len(layer.panels) > 1 else "" for panel in layer.panels]
        names = [" ".join(filter(None, (time, title or sensor))) for title in titles]
        named.append(
            (layer, tuple(replace(p, name=name) for p, name in zip(layer.panels, names, strict=True)))
        )
    return named
