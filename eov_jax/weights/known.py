"""Published backbones, for planning and benchmarks that must not download them."""

from eov_jax.config import DecoderConfig, EncoderConfig, ModelConfig, PixelConfig

QWEN3_VL_2B = ModelConfig(
    family="qwen3_vl",
    encoder=EncoderConfig(
        width=1024,
        depth=24,
        heads=16,
        mlp_width=4096,
        patch=16,
        frames=2,
        merge=2,
        position_side=48,
        taps=(5, 11, 17),
    ),
    decoder=DecoderConfig(
        width=2048,
        depth=28,
        heads=16,
        kv_heads=8,
        head_width=128,
        mlp_width=6144,
        vocab_size=151_936,
        rope_theta=5_000_000.0,
        mrope_sections=(24, 20, 20),
        max_positions=262_144,
    ),
    pixels=PixelConfig(min_area=65_536, max_area=16_777_216),
    token_count=151_669,
    deepstack=True,
)

PUBLISHED = {"Qwen/Qwen3-VL-2B-Instruct": QWEN3_VL_2B}
