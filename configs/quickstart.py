"""`tiny` on simulated scenes of every sensor: the first run, offline."""

from eov_jax.configs import preset
from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = preset("tiny")
    # Radar and thermal scenes have no colour to go by, so they take the most practice.
    kinds = ("natural", "optical", "multispectral", "temporal", "video", "fusion")
    config.simulated_scenes = dict.fromkeys(kinds, 50_000) | {"sar": 150_000, "infrared": 150_000}
    config.architecture.pixels.min_area = config.architecture.pixels.max_area = 64 * 64
    config.architecture.encoder.position_side = 8
    config.questions = ConfigDict(
        {
            "tasks": {"classify": 1.0, "ground": 2.0, "detect": 0.5, "segment": 0.25},
            "other_tasks": 0.0,
            "max_masks": 1,
        }
    )
    config.batch.row_tokens = 256
    config.stage1.steps = 100
    config.stage2.steps = 650
    return config
