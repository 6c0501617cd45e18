"""Video, from a file or an array of frames, sampled by time."""

import io
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, pairwise
from typing import TYPE_CHECKING

import numpy as np

from eov_jax.config import SensorRecipe
from eov_jax.errors import EovError
from eov_jax.prompt.messages import Panel
from eov_jax.sensors.measured import MeasuredLayer, described_bands
from eov_jax.sensors.media import Limits, Media
from eov_jax.sensors.pictures import shrink
from eov_jax.sensors.stacks import ArrayStack
from eov_jax.slis.shapes import Size, Window

if TYPE_CHECKING:
    from av.container import InputContainer
    from av.video import VideoFrame, VideoStream
    from jaxtyping import Float

    from eov_jax.sensors.tones import Pixels

# Containers that hold their own frames. A playlist could name any path or address.
_CONTAINERS = "mov,matroska,avi,mpeg,mpegts"
_PADDING = 1 << 20  # pixels that a decoder may add to a frame
_SEEK_SECONDS = 5  # a shorter gap is quicker to decode through


def sample_frames(seconds: "Float[np.ndarray, ' frames']", recipe: SensorRecipe) -> list[int]:
    """The frames nearest to evenly spaced times, which spread out if there would be too many."""
    count = math.floor(seconds[-1] * recipe.video_fps + 1e-6) + 1
    last = (count - 1) / recipe.video_fps if 1 < count <= recipe.video_frames else seconds[-1]
    times = np.linspace(0, last, min(max(count, 2), recipe.video_frames))
    return sorted({int(np.abs(seconds - time).argmin()) for time in times})


class VideoLayer:
    georeference = None

    def __init__(self, media: Media, recipe: SensorRecipe, limits: Limits) -> None:
        self.media, self._recipe, self._limits = media, recipe, limits
        self._frames: list[Pixels] = []
        self.sensor, self.date = media.sensor, media.date
        if isinstance(media.content, np.ndarray):
            if media.fps is None:
                raise EovError(f"{media.name} is an array of frames: give `fps`, its frames a second")
            if media.content.ndim not in (3, 4) or not media.content.size:
                raise EovError(
                    f"{media.name} has shape {media.content.shape}, not frames x height x width x 3"
                )
            self.size = media.content.shape[2], media.content.shape[1]
            stamps, tick = np.arange(len(media.content)), 1 / media.fps
        else:
            self.size, stamps, tick = _index(media, limits)
        seconds = (stamps - stamps[0]) * tick
        chosen = sample_frames(seconds, recipe)
        limits.check_picture(media.name, self.size, len(chosen))
        self._stamps = stamps[chosen].tolist()
        self.panels = tuple(Panel(self.size, seconds=round(float(seconds[index]), 6)) for index in chosen)

    def read(self, window: Window, size: Size) -> "list[Pixels]":
        self._frames = self._frames or self._load()
        x1, y1, x2, y2 = window
        return [shrink(frame[y1:y2, x1:x2], size) for frame in self._frames]

    def _load(self) -> "list[Pixels]":
        if not isinstance(self.media.content, np.ndarray):
            return _decode(self.media, self._stamps, self.size, self._limits)
        frames = self.media.content[self._stamps]
        if frames.dtype == np.uint8 and frames.shape[3:] == (3,):
            return list(frames)
        # As one tall image, the frames share a stretch.
        media = self.media.model_copy(update={"sensor": self.sensor or "optical"})
        stack = ArrayStack(frames.reshape(-1, *frames.shape[2:]), media)
        layer = MeasuredLayer(described_bands(stack, media), media, self._recipe)
        if len(layer.panels) > 1:
            raise EovError(f"{media.name}: a video's frames have one band or three")
        return np.split(layer.read((0, 0, *stack.size), stack.size)[0], len(frames))


@contextmanager
def _open(media: Media, limits: Limits) -> "Iterator[tuple[InputContainer, VideoStream]]":
    import av

    file = io.BytesIO(media.file_bytes or b"") if media.content is not None else os.path.abspath(media.name)
    protocols = "none" if media.content is not None else "file"
    options = {"format_whitelist": _CONTAINERS, "protocol_whitelist": protocols}
    try:
        with av.open(file, "r", container_options=options) as container:
            if not container.streams.video or not container.streams.video[0].codec_context:
                raise EovError(f"{media.name} has no video stream of a known codec")
            stream = container.streams.video[0]
            codec = stream.codec_context
            limits.check_picture(media.name, (codec.width, codec.height))
            codec.options = {
                "max_pixels": str(limits.picture_pixels + _PADDING)
            }  # later frames may be larger
            yield container, stream
    except av.FFmpegError as error:
        raise EovError(f"{media.name} is not a readable video, or is cut short: {error.strerror}") from None


def _index(media: Media, limits: Limits) -> tuple[Size, np.ndarray, float]:
    """The upright size, every frame's time stamp, and the seconds in one tick. Decodes one frame."""
    with _open(media, limits) as (container, stream):
        limits.check(media.name, "frames", stream.frames)
        stamps: list[int] = []
        size, packets = None, 0
        for packet in container.demux(stream):
            if size is None:
                size = next((_upright(frame).shape[1::-1] for frame in packet.decode()), None)
            stamp = packet.dts if packet.pts is None else packet.pts
            packets += stamp is not None and not packet.is_corrupt
            limits.check(media.name, "frames", packets)
            if stamp is not None and not packet.is_discard:
                stamps.append(stamp)
        if size is None or not stamps or ("mov" in container.format.name and packets < stream.frames):
            raise EovError(f"{media.name} is cut short: it holds {packets} of its {stream.frames} frames")
        return (size[0], size[1]), np.unique(stamps), float(stream.time_base or 0)


def _decode(media: Media, stamps: list[int], size: Size, limits: Limits) -> "list[Pixels]":
    frames = []
    with _open(media, limits) as (container, stream):
        decoded, seeks_exactly = (
            container.decode(stream),
            container.format.name.startswith(("mov", "matroska")),
        )
        for before, stamp in pairwise([stamps[0], *stamps]):
            if seeks_exactly and (stamp - before) * (stream.time_base or 0) > _SEEK_SECONDS:
                decoded = _seek(container, stream, (stamp, before, stamps[0]))
            frame = next((frame for frame in decoded if frame.pts is None or frame.pts >= stamp), None)
            if frame is None:
                raise EovError(f"{media.name} is cut short: its last frames do not decode")
            frames.append(shrink(_upright(frame), size))
    return frames


def _seek(
    container: "InputContainer", stream: "VideoStream", targets: tuple[int, ...]
) -> "Iterator[VideoFrame]":
    """Frames from the first target or before. A seek can land late; the other targets are for that."""
    for target in targets:
        container.seek(target, stream=stream)
        decoded = container.decode(stream)
        if (first := next(decoded, None)) and (first.pts or 0) <= targets[0]:
            return chain([first], decoded)
    return iter(())


def _upright(frame: "VideoFrame") -> "Pixels":
    return np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90))
