"""What a record's facts say about one view. Tasks read nothing else, so their answers are true of it."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Literal

import numpy as np

from eov_jax.data import facts
from eov_jax.data.records import LabelMap, Object, Record
from eov_jax.data.views import View
from eov_jax.slis.shapes import Box, Kind, Shape, Size, mask_shape

if TYPE_CHECKING:
    from eov_jax.sensors.scene import Scene

# A cut object is a sliver if less than this share of it shows, and it fills less than this share of the view.
SLIVER = 0.3

Scope = Literal["all", "image", "local"]  # "image": labels and given text; "local": objects and maps


@dataclass(frozen=True, eq=False)
class Sighting:
    """An object as one view shows it."""

    item: Object
    box: Box  # in pixels of the view
    view: View
    image_size: Size
    remnant: Shape | None = None  # what the window leaves of it, if it is cut, in pixels of the image

    @property
    def label(self) -> str:
        return self.item.label

    def shape(self, kind: Kind) -> Shape:
        """In pixels of the view. The caller has checked `facts.has_kind`."""
        shape = None
        if kind != "box" and self.remnant is None:
            shape = facts.shape_of(self.item, kind, self.image_size)
        elif kind != "box" and self.remnant and self.remnant.kind == "mask":
            shape = facts.from_mask(self.remnant, kind, self.image_size)
        if shape:
            return self.view.move(shape)
        if kind == "point":
            return Shape(self.label, kind, facts.centre(self.box), image_size=self.view.size)
        return Shape(self.label, "box", self.box, image_size=self.view.size)


@dataclass(frozen=True)
class Cover:
    """A label map as one view shows it."""

    masks: dict[str, facts.Pixels]  # of the classes that occur
    absent: list[str]  # empty where some pixels are not labelled, since a class might hide there
    complete: bool  # every pixel is labelled

    def shape(self, name: str) -> Shape:
        pixels = self.masks[name]
        mask = mask_shape(name, pixels)
        assert mask is not None
        return facts.from_mask(mask, "mask", (pixels.shape[1], pixels.shape[0]))


class Evidence:
    def __init__(self, record: Record, scene: "Scene", view: View, scope: Scope = "all") -> None:
        self.record, self.scene, self.view, self.size = record, scene, view, view.size
        self.local = scope != "image"
        whole = scope != "local" and view.is_whole(scene.size)
        self.verbatim = whole and not view.flip and not view.turns  # given text holds
        self.labels = tuple(dict.fromkeys(record.labels)) if whole else ()
        self.multi_label = record.multi_label or len(self.labels) > 1

        self.seen: list[Sighting] = []
        self._doubtful: set[str] = set()  # classes with a sliver in view: their number is unclear
        self._unlisted: set[str] = set()  # classes with a crowd in view, or an object that has no place
        for item in record.objects if self.local else ():
            self._look(item)

        classes = record.classes if record.classes is not None else [item.label for item in record.objects]
        # The classes whose objects in view, slivers aside, are all known; and those with no sliver either.
        self.listed: dict[str, list[Sighting]] = {
            name: [] for name in (classes if self.local else ()) if name not in self._unlisted
        }
        for sighting in self.seen:
            if sighting.label in self.listed:
                self.listed[sighting.label].append(sighting)
        self.certain = {name: group for name, group in self.listed.items() if name not in self._doubtful}
        self.present = [name for name, group in self.listed.items() if group]
        self.absent = [name for name, group in self.certain.items() if not group]

    @property
    def all_known(self) -> bool:
        """Whether every object in view belongs to a class that is `certain`."""
        return not (self._doubtful or self._unlisted) and all(one.label in self.certain for one in self.seen)

    def supports(self, name: str, kind: Kind) -> bool:
        """Whether all of a class in view has this kind of shape. An absent class goes by the whole record."""
        items = [sighting.item for sighting in self.listed[name]] or self.record.objects
        return all(facts.has_kind(item, kind) for item in items)

    @cached_property
    def cover(self) -> Cover | None:
        return self._read(self.record.label_map)

    @cached_property
    def change(self) -> Cover | None:
        return self._read(self.record.change_map)

    def _read(self, label_map: LabelMap | None) -> Cover | None:
        if label_map is None or not self.local:
            return None
        from eov_jax.sensors.labels import UNLABELLED, read_label_map

        window = None if self.view.is_whole(self.scene.size) else self.view.window
        values = self.view.apply(read_label_map(label_map.media, self.scene, window))
        masks = facts.class_masks(label_map, values)
        complete = not any((values == value).any() for value in (UNLABELLED, *label_map.ignore))
        names = dict.fromkeys(
            name for value, name in label_map.classes.items() if value not in label_map.ignore
        )
        return Cover(masks, [name for name in names if complete and name not in masks], complete)

    def _look(self, item: Object) -> None:
        size, (left, top, right, bottom) = self.scene.size, self.view.window
        box = facts.extent_of(item, size)
        if box is None:
            self._unlisted.add(item.label)
            return
        inside: Box = max(box[0], left), max(box[1], top), min(box[2], right), min(box[3], bottom)
        if inside[0] > inside[2] or inside[1] > inside[3]:
            return
        remnant, shown, whole = None, facts.area(inside), facts.area(box)
        if inside != box:
            remnant = Shape(item.label, "box", inside)
            # A slanted object's box can reach into a window that the object itself misses.
            if shown and facts.has_kind(item, "rotated_box") and (mask := facts.footprint(item, size)):
                assert mask.cells is not None
                x, y = mask.window[:2]
                rows, columns = (
                    slice(max(top - y, 0), max(bottom - y, 0)),
                    slice(max(left - x, 0), max(right - x, 0)),
                )
                pixels = mask.cells[rows, columns]
                remnant = mask_shape(item.label, pixels, (max(left, x), max(top, y)))
                shown, whole = int(np.count_nonzero(pixels)), int(np.count_nonzero(mask.cells))
            if not shown or remnant is None:
                return
            inside = remnant.bounds
        if item.crowd:
            self._unlisted.add(item.label)
        elif shown < SLIVER * min(whole, facts.area(self.view.window)):
            self._doubtful.add(item.label)
        else:
            self.seen.append(Sighting(item, self.view.move_box(inside), self.view, size, remnant))
