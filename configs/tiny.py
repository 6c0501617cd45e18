"""A small Qwen3-VL from scratch, encoder and all: real data on a laptop."""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    encoder = {"width": 64, "depth": 3, "heads": 2, "mlp_width": 192, "taps": (0, 1, 2)}
    patches = {"patch": 8, "frames": 2, "merge": 2, "position_side": 12}
    # With three layers, the third DeepStack merger comes after the last attention and has no effect.
    decoder = {"width": 128, "depth": 3, "heads": 2, "kv_heads": 1, "head_width": 64, "mlp_width": 256}
    config = ConfigDict()
    config.architecture = ConfigDict(
        {
            "family": "qwen3_vl",
            "encoder": encoder | patches,
            "decoder": decoder | {"rope_theta": 1000.0, "mrope_sections": (12, 10, 10)},
            "pixels": {"min_area": 96 * 96, "max_area": 96 * 96, "video_max_area": 8 * 96 * 96},
        }
    )
    config.method = ConfigDict({"train_encoder": True})
    config.questions = ConfigDict(
        {
            "windows": {"min_side": 110, "max_side": 260, "per_visit": 2, "scan_sides": (160, 256, 448)},
            "tasks": {"detect": 1.0, "classify": 1.0, "segment": 0.15, "ground": 0.15},
            "other_tasks": 0.02,
            "max_masks": 2,
        }
    )
    config.batch = ConfigDict({"rows": 8, "row_tokens": 384, "loss_chunk": 64})
    config.stage1 = ConfigDict({"steps": 500})
    config.stage2 = ConfigDict({"steps": 3000})
    config.optimizer = ConfigDict(
        {"kernels": "muon", "learning_rate": 6e-3, "weight_decay": 0.05, "beta2": 0.98}
    )
    config.log_every = 50
    config.eval_every = 1000
    config.checkpoint_every = 1000
    return config
