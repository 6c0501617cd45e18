from itertools import combinations

import numpy as np
import pytest
import shapely

from eov_jax.data.facts import shape_of, shapes_of
from eov_jax.data.simulator import SIMULATED, simulate, write_simulated
from eov_jax.data.sources import open_source
from eov_jax.data.tasks.derive import evaluation_conversations
from eov_jax.sensors.scene import open_scene

PANELS = {"multispectral": 2, "temporal": 2, "video": 4, "fusion": 2}


def pixels_of(record):
    return np.stack(open_scene(record.media).read())


@pytest.mark.parametrize("modality", SIMULATED)
def test_scenes_are_seeded_labelled_and_of_their_modality(modality):
    assert np.array_equal(pixels_of(simulate(modality, 0, 1)), pixels_of(simulate(modality, 0, 1)))
    assert not np.array_equal(pixels_of(simulate(modality, 0, 1)), pixels_of(simulate(modality, 1, 1)))
    tasks = set()
    for index in range(20):
        record = simulate(modality, 0, index)
        scene = open_scene(record.media)
        assert (scene.modality, record.dataset) == (modality, f"simulated_{modality}")
        assert pixels_of(record).shape == (PANELS.get(modality, 1), 64, 64, 3)
        boxes = [shapely.box(*item.box) for item in record.objects]
        assert 1 <= len(boxes) <= 3 and all(shapely.box(0, 0, 64, 64).covers(box) for box in boxes)
        assert not any(one.intersects(other) for one, other in combinations(boxes, 2))
        tasks |= {one.task for one in evaluation_conversations(record, scene)}
    assert tasks >= {"classify", "ground", "detect", "segment"}


@pytest.mark.parametrize("modality", SIMULATED)
def test_the_pixels_under_a_label_show_its_class(modality):
    """The mean colour of the first panel, under each mask and under none, finds its class by nearest mean."""
    samples = []
    for index in range(80):
        record = simulate(modality, 0, index)
        pixels = pixels_of(record)[0]
        masks = [shape_of(item, "mask", (64, 64)).mask for item in record.objects]
        samples += [
            (item.label, pixels[mask].mean(0)) for item, mask in zip(record.objects, masks, strict=True)
        ]
        samples.append((record.labels[0], pixels[~np.any(masks, 0)].mean(0)))
    means = {name: np.mean([c for label, c in samples if label == name], 0) for name, _ in samples}
    right = [min(means, key=lambda name: np.linalg.norm(means[name] - c)) == label for label, c in samples]
    assert len(means) == 8 and np.mean(right) > 0.98


def test_the_change_map_and_the_video_caption_match_the_pixels():
    for index in range(20):
        record = simulate("temporal", 0, index)
        before, after = pixels_of(record)
        assert np.array_equal((before != after).any(-1), record.change_map.media.content)

        record = simulate("video", 0, index)
        frames, mask = pixels_of(record), shape_of(record.objects[0], "mask", (64, 64)).mask
        shift = {"left": (0, -6), "right": (0, 6), "up": (-6, 0), "down": (6, 0)}[
            record.captions[0].split()[-1][:-1]
        ]
        assert np.array_equal(frames[0][mask], frames[3][np.roll(mask, shift, (0, 1))])


def test_files_hold_what_was_simulated(tmp_path):
    for modality, path in zip(SIMULATED, write_simulated(tmp_path, 2, seed=5), strict=True):
        for index, stored in enumerate(open_source(path)):
            made = simulate(modality, 5, index)
            assert np.array_equal(pixels_of(stored), pixels_of(made))
            scenes = open_scene(stored.media), open_scene(made.media)
            assert scenes[0].panels == scenes[1].panels
            assert repr(shapes_of(stored, scenes[0])) == repr(shapes_of(made, scenes[1]))
