"""Earth-OneVision at full size, on Qwen3-VL-2B: for TPU pods and GPUs."""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.init_from = "Qwen/Qwen3-VL-2B-Instruct"
    config.method = ConfigDict({"mask_frame": "box", "smooth_start": True})
    # At most 576 tokens for a picture and 2,048 for a video.
    config.pixels = ConfigDict({"max_area": 768 * 768, "video_max_area": 2048 * 2048})
    config.batch = ConfigDict({"rows": 256, "row_tokens": 4096, "device_rows": 1, "loss_chunk": 512})
    config.stage1 = ConfigDict({"epochs": 4.0})
    config.stage2 = ConfigDict({"epochs": 4.0})
    config.optimizer = ConfigDict({"learning_rate": 2e-5, "new_rate_factor": 10.0})
    config.scan_layers = True
    config.remat = True
    config.eval_every = 1000
    config.checkpoint_every = 250
    return config
