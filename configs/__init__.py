"""Presets, installed as `eov_jax.configs`. `eov_jax.config.TrainConfig` has every key and its default."""

import importlib

from ml_collections import ConfigDict

PRESETS = ("2b", "paper", "small", "tiny", "quickstart")


def preset(name: str) -> ConfigDict:
    """A fresh copy, for a config file to build on."""
    return importlib.import_module(f"{__name__}.{name}").get_config()
