from fractions import Fraction

import av
import numpy as np
import pytest

from eov_jax.config import SensorRecipe
from eov_jax.errors import EovError
from eov_jax.sensors.media import Limits, as_media
from eov_jax.sensors.scene import open_scene
from tests.rasters import scene_of


def write_video(path, stamps, codec="mpeg4", **options):
    """At 30 ticks a second. The brightness of frame n is 4 n."""
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(codec, 30, options={"bf": "2"})
        codec = stream.codec_context
        codec.width, codec.height, codec.bit_rate = 48, 32, 4_000_000
        for number, stamp in enumerate(stamps):
            frame = av.VideoFrame.from_ndarray(np.full((32, 48, 3), 4 * number, np.uint8), "rgb24")
            frame.pts, frame.time_base = stamp, Fraction(1, 30)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def shown(scene):
    """Each panel's time and the number of its frame."""
    return [
        (round(p.seconds, 2), round(f.mean() / 4)) for p, f in zip(scene.panels, scene.read(), strict=True)
    ]


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi", "ts"])
def test_files_bytes_and_arrays_are_sampled_alike(tmp_path, suffix):
    path = write_video(tmp_path / f"a.{suffix}", range(61), "mpeg2video" if suffix == "ts" else "mpeg4")
    frames = np.broadcast_to(4 * np.arange(61, dtype=np.uint8)[:, None, None, None], (61, 32, 48, 3))
    for scene in (scene_of(path), scene_of(path.read_bytes()), scene_of(frames, fps=30)):
        assert (scene.modality, scene.size) == ("video", (48, 32))
        assert shown(scene) == [(0, 0), (0.5, 15), (1, 30), (1.5, 45), (2, 60)]


def test_uneven_frames_keep_their_times(tmp_path):
    frames = [np.full((32, 48, 3), 4 * number, np.uint8) for number in (1, 0, 2, 3)]
    for scene in (
        scene_of(write_video(tmp_path / "a.mp4", [0, 30, 300, 330])),
        scene_of(frames, seconds=[1, 0, 10, 11]),
    ):
        assert shown(scene) == [(0, 0), (1, 1), (10, 2), (11, 3)]


def test_a_long_video_is_sampled_to_its_end(tmp_path):
    scene = open_scene(as_media(write_video(tmp_path / "a.mp4", range(61))), SensorRecipe(video_frames=3))
    assert shown(scene) == [(0, 0), (1, 30), (2, 60)]


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_seeking_lands_on_the_very_frames(tmp_path, suffix):
    path = write_video(tmp_path / f"a.{suffix}", range(0, 1830, 30))
    assert shown(open_scene(as_media(path), SensorRecipe(video_frames=7))) == [
        (n, n) for n in range(0, 61, 10)
    ]


def test_deep_frames_share_one_stretch():
    frames = np.random.default_rng(0).integers(7000, 7100, (3, 8, 8)) + np.reshape([0, 500, 1000], (3, 1, 1))
    means = [frame.mean() for frame in scene_of(frames.astype(np.uint16), fps=2, sensor="infrared").read()]
    assert means == pytest.approx([10, 128, 245], abs=10)


@pytest.mark.parametrize("options", [{}, {"movflags": "faststart"}])
def test_a_truncated_video_is_named(tmp_path, options):
    path = write_video(tmp_path / "cut.mp4", range(61), **options)
    path.write_bytes(path.read_bytes()[:-400])
    with pytest.raises(EovError, match=r"cut\.mp4 is .*cut short"):
        scene_of(path).read()


@pytest.mark.parametrize("limits", [Limits(frames=60), Limits(picture_pixels=48 * 32 * 4)])
def test_limits(tmp_path, limits):
    with pytest.raises(EovError, match="the limit is"):
        open_scene(as_media(write_video(tmp_path / "a.mkv", range(61))), limits=limits)
