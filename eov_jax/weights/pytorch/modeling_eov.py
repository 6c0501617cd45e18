"""Earth-OneVision in PyTorch: the stock models, with ACSA and any DeepStack that they lack.

The model types are our own, so that stock classes refuse these weights and never skip some of them.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import (
    Idefics3Config,
    Idefics3ForConditionalGeneration,
    Idefics3Model,
    Qwen3VLConfig,
    Qwen3VLForConditionalGeneration,
    Qwen3VLVisionModel,
)
from transformers.models.idefics3.modeling_idefics3 import Idefics3VisionEmbeddings

from .generation_eov import FollowsGrammar


class LowRank(nn.Module):
    def __init__(self, width: int, rank: int) -> None:
        super().__init__()
        self.down, self.up = nn.Linear(width, rank, bias=False), nn.Linear(rank, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.up(self.down(x))


class Acsa(nn.Module):
    """The encoder's last layer attends to its earlier ones, within each picture."""

    def __init__(self, width: int, eps: float, taps: Sequence[int], rank: int, heads: int) -> None:
        super().__init__()
        self.taps, self.heads = taps, heads
        self.query = nn.Linear(width, width, bias=False)
        self.query_biases = nn.Parameter(torch.zeros(len(taps), width))
        self.keys = nn.ModuleList(LowRank(width, rank) for _ in taps)
        self.values = nn.ModuleList(LowRank(width, rank) for _ in taps)
        self.scale_logits = nn.Parameter(torch.zeros(len(taps)))
        self.output = nn.Linear(width, width, bias=False)
        self.norm = nn.LayerNorm(width, eps)

    def forward(self, last: Tensor, states: Sequence[Tensor], lengths: Sequence[int]) -> Tensor:
        """`states`: the first block's input, then each block's output. `lengths`: each picture's patches."""
        query = self.query(last)
        shares = self.scale_logits.float().softmax(0).to(query.dtype)
        fused = torch.zeros_like(query)
        for scale, block in enumerate(self.taps):
            tap = states[block + 1]
            projected = query + self.query_biases[scale], self.keys[scale](tap), self.values[scale](tap)
            by_head = (x.reshape(1, sum(lengths), self.heads, -1).transpose(1, 2) for x in projected)
            pictures = zip(*(x.split(lengths, dim=2) for x in by_head), strict=True)
            attended = torch.cat(
                [nn.functional.scaled_dot_product_attention(*qkv) for qkv in pictures], dim=2
            )
            fused = fused + shares[scale] * attended.transpose(1, 2).reshape_as(query)
        return last + self.norm(self.output(fused))


class EovQwen3VLConfig(Qwen3VLConfig):
    model_type = "eov_qwen3_vl"


class EovQwen3VLVisionModel(Qwen3VLVisionModel):
    def __init__(self, config: Any, eov: dict[str, Any]) -> None:
        super().__init__(config)
        self.acsa = Acsa(config.hidden_size, 1e-6, eov["taps"], **eov["acsa"])

    def forward(self, hidden_states: Tensor, grid_thw: Tensor, **kwargs: Any) -> Any:
        kwargs |= {"output_hidden_states": True, "return_dict": True}
        output = super().forward(hidden_states, grid_thw, **kwargs)
        lengths = [rows * columns for frames, rows, columns in grid_thw.tolist() for _ in range(frames)]
        output.pooler_output = self.merger(self.acsa(output.last_hidden_state, output.hidden_states, lengths))
        return output


class EovQwen3VLForConditionalGeneration(FollowsGrammar, Qwen3VLForConditionalGeneration):
    config: EovQwen3VLConfig

    def __init__(self, config: EovQwen3VLConfig) -> None:
        super().__init__(config)
        self.model.visual = EovQwen3VLVisionModel(config.vision_config, config.eov)
        self.post_init()


class EovIdefics3Config(Idefics3Config):
    model_type = "eov_idefics3"


class ResampledEmbeddings(Idefics3VisionEmbeddings):
    """Interpolates the learned positions to the picture's size, where the stock class takes the nearest."""

    def forward(self, pixel_values: Tensor, patch_attention_mask: Tensor) -> Tensor:
        patches = self.patch_embedding(pixel_values)
        side = self.num_patches_per_side
        table = self.position_embedding.weight.T.reshape(1, -1, side, side)
        positions = nn.functional.interpolate(table, patches.shape[2:], mode="bilinear", align_corners=True)
        return (patches + positions).flatten(2).transpose(1, 2).contiguous()


class DeepStackMerger(nn.Module):
    def __init__(self, block_width: int, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(block_width, 1e-6)
        self.linear_fc1, self.linear_fc2 = nn.Linear(block_width, width), nn.Linear(width, width)

    def forward(self, blocks: Tensor) -> Tensor:
        return self.linear_fc2(nn.functional.gelu(self.linear_fc1(self.norm(blocks))))


class EovIdefics3Model(Idefics3Model):
    """DeepStack's features travel beside the visual tokens, as further channels, up to the decoder.

    So generation expands them for beams and drops them after the prompt, just as it does the tokens.
    """

    def __init__(self, config: EovIdefics3Config) -> None:
        super().__init__(config)
        eov, vision, width = config.eov, config.vision_config, config.text_config.hidden_size
        self.vision_model.embeddings = ResampledEmbeddings(vision)
        self.acsa = eov["acsa"] and Acsa(
            vision.hidden_size, vision.layer_norm_eps, eov["taps"], **eov["acsa"]
        )
        self.taps = eov["taps"] if eov["deepstack"] else []
        block_width = vision.hidden_size * config.scale_factor**2
        self.deepstack_merger_list = nn.ModuleList(DeepStackMerger(block_width, width) for _ in self.taps)
        self.text_model.register_forward_pre_hook(_set_deepstack_aside, with_kwargs=True)
        for index, layer in enumerate(self.text_model.layers[: len(self.taps)]):
            layer.register_forward_hook(partial(_add_deepstack, index), with_kwargs=True)

    def get_image_features(
        self, pixel_values: Tensor, pixel_attention_mask: Tensor | None = None, **kwargs: Any
    ) -> Any:
        kwargs |= {"output_hidden_states": True, "return_dict": True}
        output = super().get_image_features(pixel_values, pixel_attention_mask, **kwargs)
        last, states = output.last_hidden_state, output.hidden_states
        if self.acsa:
            last = self.acsa(last, states, [last.shape[1]] * len(last))
        features = [self.connector(last)]
        for block, merger in zip(self.taps, self.deepstack_merger_list, strict=True):
            features.append(merger(self.connector.pixel_shuffle(states[block + 1], self.config.scale_factor)))
        counts = [len(tokens) for tokens in output.pooler_output]
        output.pooler_output = list(torch.cat(features, dim=-1).flatten(0, 1).split(counts))
        return output

    def inputs_merger(self, input_ids: Tensor, inputs_embeds: Tensor, image_hidden_states: Tensor) -> Tensor:
        place = partial(super().inputs_merger, input_ids, inputs_embeds)
        main, *deepstack = image_hidden_states.split(inputs_embeds.shape[-1], dim=-1)
        text = place(torch.zeros_like(main))
        return torch.cat([place(main), *(place(features) - text for features in deepstack)], dim=-1)


class EovIdefics3ForConditionalGeneration(FollowsGrammar, Idefics3ForConditionalGeneration):
    config: EovIdefics3Config

    def __init__(self, config: EovIdefics3Config) -> None:
        super().__init__(config)
        self.model = EovIdefics3Model(config)
        self.post_init()


def _set_deepstack_aside(decoder: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    if kwargs.get("inputs_embeds") is None:
        return args, kwargs
    embeddings, *deepstack = kwargs["inputs_embeds"].split(decoder.config.hidden_size, dim=-1)
    return args, kwargs | {"inputs_embeds": embeddings, "deepstack": deepstack}


def _add_deepstack(index: int, layer: nn.Module, args: Any, kwargs: dict[str, Any], output: Tensor) -> Tensor:
    return output + kwargs["deepstack"][index] if kwargs.get("deepstack") else output
