"""Rasters of class values."""

from typing import TYPE_CHECKING

import numpy as np
from PIL import ImageOps

from eov_jax.errors import EovError
from eov_jax.sensors.layers import fetched, kind_of, open_stack
from eov_jax.sensors.media import Limits, Media
from eov_jax.sensors.pictures import check_size, open_picture
from eov_jax.sensors.scene import Scene
from eov_jax.sensors.stacks import ArrayStack, Stack
from eov_jax.slis.shapes import Window

if TYPE_CHECKING:
    from jaxtyping import Int

UNLABELLED = -1  # where a georeferenced map does not reach, or holds NaN


def read_label_map(
    media: Media, scene: Scene, window: Window | None = None
) -> "Int[np.ndarray, 'height width']":
    """Class values on the scene's grid. A palette gives its indices, and a nodata value stays as it is."""
    stack = _open(fetched(media))
    check_size(media, stack.size)
    x1, y1, x2, y2 = window = window or (0, 0, *scene.size)
    if stack.georeference and scene.georeference:
        from eov_jax.sensors.alignment import warp_between

        if warp := warp_between(stack.georeference, scene.georeference):
            warped = warp.apply(
                lambda part, _: [_classes(stack, part)], window, (x2 - x1, y2 - y1), UNLABELLED
            )
            return warped[0] if warped else np.full((y2 - y1, x2 - x1), UNLABELLED, np.int32)
    if stack.size != scene.size:
        sizes = " and ".join(f"{width} x {height}" for width, height in (stack.size, scene.size))
        raise EovError(f"the label map {media.name} and its image {scene.name} differ in size: {sizes}")
    return _classes(stack, window)


def _open(media: Media) -> Stack:
    if isinstance(media.content, np.ndarray) or kind_of(media) != "picture":
        return open_stack(media, Limits())
    with open_picture(media, Limits()) as image:
        return ArrayStack(np.asarray(ImageOps.exif_transpose(image)), media)


def _classes(stack: Stack, window: Window) -> "Int[np.ndarray, 'height width']":
    size = window[2] - window[0], window[3] - window[1]
    colours = range(3 if len(stack.bands) >= 3 else 1)  # a last band beyond these is alpha
    values, *others = (np.ma.getdata(stack.read(index, window, size)) for index in colours)
    if len(stack.bands) > 4 or any(not np.array_equal(values, other) for other in others):
        raise EovError(
            f"the label map {stack.name} is in colour: save it with one band of classes, or a palette"
        )
    if values.dtype.kind == "f":
        values = np.where(np.abs(values) < 2**31, values, UNLABELLED)
        if (values % 1).any():
            raise EovError(f"the label map {stack.name} holds fractions, not class values")
    return values.astype(np.int32)
