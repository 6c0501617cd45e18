"""The method on SmolVLM-256M, one tile an image: real pretrained weights that train on a CPU."""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.init_from = "HuggingFaceTB/SmolVLM-256M-Instruct"
    # One resize to the tile, where the stock processor goes through 2,048 pixels first.
    config.pixels = ConfigDict({"staging_edge": 0})
    config.questions = ConfigDict({"max_masks": 3})
    config.batch = ConfigDict({"rows": 8, "row_tokens": 512, "device_rows": 1, "loss_chunk": 64})
    config.stage1 = ConfigDict({"steps": 20})
    config.stage2 = ConfigDict({"steps": 20})
    config.optimizer = ConfigDict({"learning_rate": 5e-5, "new_rate_factor": 5.0, "warmup": 0.1})
    config.log_every = 1
    config.eval_every = 20
    config.eval_batches = 1
    config.checkpoint_every = 10
    return config
