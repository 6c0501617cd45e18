"""The validated settings: `ModelConfig` is stored with a model, and `TrainConfig` describes a run."""

import math
from typing import Annotated, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

Family = Literal["qwen3_vl", "idefics3"]
Precision = Literal["float32", "bfloat16"]
Sensor = Literal["natural", "optical", "sar", "infrared", "multispectral"]
Modality = Literal["natural", "optical", "sar", "infrared", "multispectral", "temporal", "video", "fusion"]
Stage = Literal[1, 2]
Share = Annotated[float, Field(ge=0, le=1)]


class Settings(BaseModel):
    """Immutable and hashable, and an unknown key is an error."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class EncoderConfig(Settings):
    width: PositiveInt
    depth: PositiveInt
    heads: PositiveInt
    mlp_width: PositiveInt
    patch: PositiveInt  # pixels along a side
    frames: PositiveInt  # video frames in one patch; a still fills them all
    merge: PositiveInt  # patches along a side of one visual token
    position_side: PositiveInt  # the learned positions form a square of this side
    taps: tuple[NonNegativeInt, ...]  # the blocks whose outputs feed ACSA and DeepStack
    norm_eps: PositiveFloat = 1e-6
    rope_theta: PositiveFloat = 10_000.0  # Qwen3-VL only

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"{self.heads} heads do not divide a width of {self.width}")
        if any(tap >= self.depth for tap in self.taps):
            raise ValueError(f"taps {self.taps} must be below the depth, {self.depth}")
        return self


class DecoderConfig(Settings):
    width: PositiveInt
    depth: PositiveInt
    heads: PositiveInt
    kv_heads: PositiveInt
    head_width: PositiveInt
    mlp_width: PositiveInt
    vocab_size: NonNegativeInt = 0  # rows of the embedding, padding included; a new decoder's is derived
    tied: bool = True
    norm_eps: PositiveFloat = 1e-6
    rope_theta: PositiveFloat = 10_000.0
    mrope_sections: tuple[int, int, int] | None = None  # frequencies of time, height and width
    max_positions: PositiveInt = 4096

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.heads % self.kv_heads:
            raise ValueError(f"{self.kv_heads} key-value heads do not divide {self.heads} heads")
        return self


class AcsaConfig(Settings):
    rank: PositiveInt
    heads: PositiveInt


class SlisConfig(Settings):
    first_id: NonNegativeInt  # the spatial tokens follow the text tokens
    grid: PositiveInt = 24
    frame: Literal["box", "image"] = "box"  # what a mask's grid spans


class PixelConfig(Settings):
    """How a picture is resized and normalised. Areas are in pixels."""

    min_area: PositiveInt
    max_area: PositiveInt
    square: bool = False  # always a square of `max_area`, as Idefics3 has it
    staging_edge: NonNegativeInt = 0  # Idefics3's processor first brings the longer edge to this; 0 skips it
    resample: Literal["bilinear", "bicubic", "lanczos"] = "bicubic"
    video_min_area: PositiveInt = 4096  # over all frames together
    video_max_area: PositiveInt = 25_165_824
    mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    std: tuple[float, float, float] = (0.5, 0.5, 0.5)


class SensorRecipe(Settings):
    """How measurements become 8-bit pictures. Training and inference share it."""

    sar_decibels: tuple[float, float] = (-30.0, 5.0)
    sar_ratio_decibels: tuple[float, float] = (-5.0, 20.0)
    reflectance_max: PositiveFloat = 1.0
    reflectance_gamma: PositiveFloat = 2.2
    stretch_percentiles: tuple[float, float] = (0.5, 99.5)  # for values with no physical scale
    video_fps: PositiveFloat = 2.0
    video_frames: PositiveInt = 16  # at most; a longer video is sampled more sparsely


class WindowConfig(Settings):
    """Training on windows of larger images, and scanning at the same scales. Sides are in source pixels."""

    min_side: PositiveInt
    max_side: PositiveInt  # widened for an object that would not fit
    near_object: Share = 0.7  # the share of windows placed around an object
    per_visit: PositiveInt = 1
    scan_sides: tuple[PositiveInt, ...]
    threshold: Share = 0.3  # the least score that a scan reports


class ModelConfig(Settings):
    family: Family
    encoder: EncoderConfig
    decoder: DecoderConfig
    pixels: PixelConfig
    token_count: NonNegativeInt = 0  # ids from here up are padding rows, never generated or scored
    deepstack: bool = False
    acsa: AcsaConfig | None = None
    slis: SlisConfig | None = None
    sensors: SensorRecipe = SensorRecipe()
    windows: WindowConfig | None = None  # set when the model was trained on windows

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.deepstack and len(self.encoder.taps) > self.decoder.depth:
            raise ValueError(f"DeepStack needs a decoder layer for each of {len(self.encoder.taps)} taps")
        side, unit = math.isqrt(self.pixels.max_area), self.encoder.patch * self.encoder.merge
        if self.pixels.square and (side**2 != self.pixels.max_area or side % unit):
            raise ValueError(f"pixels.max_area must be the square of a multiple of {unit}, for this model")
        return self


class MeshConfig(Settings):
    """Devices along each axis. Those left unset share out the devices at hand."""

    data: PositiveInt | None = None
    fsdp: PositiveInt | None = None
    tensor: PositiveInt = 1


class MethodConfig(Settings):
    """What Earth-OneVision adds to a backbone. The switches are for ablations."""

    acsa: bool = True
    acsa_rank: PositiveInt | None = None  # by default an eighth of the encoder's width
    acsa_heads: PositiveInt | None = None  # by default the encoder's
    deepstack: bool = True
    smooth_start: bool = True
    mask_grid: PositiveInt = 24
    mask_frame: Literal["box", "image"] = "box"
    train_encoder: bool = False


class SourceConfig(Settings):
    path: str
    weight: NonNegativeFloat = 1.0  # visits to each of its records in an epoch
    stages: tuple[Stage, ...] | None = None  # by default each record's sensors decide


class QuestionConfig(Settings):
    """What is asked of each record at each visit."""

    tasks: dict[str, NonNegativeFloat] = {}  # mean number of questions in a view, by task
    other_tasks: NonNegativeFloat = 1.0  # the same, for each task not named in `tasks`
    max_masks: PositiveInt = 8  # a question whose answer needs more is not derived
    flips: bool = True  # flips and quarter turns
    views: NonNegativeInt = 0  # a record cycles through this many seeded views; 0 draws anew at each visit
    windows: WindowConfig | None = None


class BatchConfig(Settings):
    rows: PositiveInt = 8  # in the global batch
    row_tokens: PositiveInt = 1024
    row_strips: PositiveInt | None = None  # a strip holds one picture of the largest size; fitted by default
    device_rows: PositiveInt | None = None  # rows on a device at once; the rest accumulate their gradients
    loss_chunk: PositiveInt = 128  # supervised positions of a row whose logits exist at once


class StageConfig(Settings):
    epochs: NonNegativeFloat = 4.0
    steps: NonNegativeInt | None = None  # in place of epochs


class OptimizerConfig(Settings):
    kernels: Literal["adamw", "muon"] = "adamw"  # what updates the matrices; all else takes AdamW
    learning_rate: PositiveFloat = 2e-5
    new_rate_factor: PositiveFloat = 10.0  # for the weights that the starting model lacks
    warmup: Share = 0.03  # of each stage
    final_rate: Share = 0.0  # of the peak
    weight_decay: NonNegativeFloat = 0.01
    beta1: Share = 0.9
    beta2: Share = 0.95
    clip_norm: PositiveFloat = 1.0


class TrainConfig(Settings):
    seed: NonNegativeInt = 0
    init_from: str | None = None
    architecture: ModelConfig | None = None  # of a new model, when `init_from` is unset
    text_tokens: PositiveInt = 1024  # at most, in the vocabulary that a new model learns from its data
    method: MethodConfig = MethodConfig()
    pixels: dict[str, int] = {}  # overrides of the starting model's `PixelConfig`
    sensors: SensorRecipe | None = None  # by default the starting model's

    sources: dict[str, SourceConfig] = {}
    validation: tuple[str, ...] = ()
    simulated_scenes: dict[Modality, PositiveInt] = {}  # trained on when there is no source
    questions: QuestionConfig = QuestionConfig()
    batch: BatchConfig = BatchConfig()

    stage1: StageConfig = StageConfig()
    stage2: StageConfig = StageConfig()
    optimizer: OptimizerConfig = OptimizerConfig()

    mesh: MeshConfig = MeshConfig()
    precision: Precision | None = None  # by default bfloat16 on accelerators and float32 on the CPU
    scan_layers: bool = False
    remat: bool = False

    log_every: PositiveInt = 10
    eval_every: PositiveInt = 500
    eval_batches: PositiveInt = 8  # that the validation loss is taken over
    checkpoint_every: PositiveInt = 500
    keep_checkpoints: PositiveInt = 2
    profile_steps: tuple[PositiveInt, PositiveInt] | None = None  # the first and last of a profiler trace
    accept_changes: bool = False  # resume although the data or the recipe changed

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.init_from is None and self.architecture is None:
            raise ValueError("set `init_from` to a model, or `architecture` to start a new one")
        return self
