"""The paper as we know it: `2b` with masks over the whole image and a random start for the new tokens."""

from eov_jax.configs import preset
from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = preset("2b")
    config.method.mask_frame = "image"
    config.method.smooth_start = False
    return config
