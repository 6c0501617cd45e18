"""Presets, installed as `eov_jax.configs`. Each file has a `get_config()`."""
