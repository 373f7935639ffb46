"""Deformable DETR's attention layer (Zhu et al., 2021)."""

import math
import operator

import torch
from torch import Tensor, nn

from nthgrad._core.arguments import check_count, check_floating, check_shape
from nthgrad._core.shards import replicated_like
from nthgrad.deformable._attention.function import Shapes, Starts, ms_deform_attn

_NAME = "MSDeformAttn"


class MSDeformAttn(nn.Module):
    """Each query predicts, for each head and level, where to look and how much to weigh it.

    Loads the `state_dict` of Deformable DETR's layer of this name.

    >>> layer = nthgrad.nn.MSDeformAttn(d_model=16, n_levels=2, n_heads=4)
    >>> pixels, centres = torch.randn(1, 4 * 6 + 2 * 3, 16), torch.rand(1, 5, 2, 2)
    >>> layer(torch.randn(1, 5, 16), centres, pixels, [(4, 6), (2, 3)]).shape
    torch.Size([1, 5, 16])
    """

    def __init__(
        self, d_model: int = 256, n_levels: int = 4, n_heads: int = 8, n_points: int = 4
    ) -> None:
        super().__init__()
        self.d_model = check_count(_NAME, "d_model", d_model)
        self.n_levels = check_count(_NAME, "n_levels", n_levels)
        self.n_heads = check_count(_NAME, "n_heads", n_heads)
        self.n_points = check_count(_NAME, "n_points", n_points)
        if d_model % n_heads:
            raise ValueError(
                f"{_NAME}: d_model must be a multiple of n_heads, {n_heads}, got {d_model}."
            )
        samples = n_heads * n_levels * n_points
        self.sampling_offsets = nn.Linear(d_model, 2 * samples)
        self.attention_weights = nn.Linear(d_model, samples)
        self.value_proj = nn.Linear(d_model, d_model)
        self.output_proj = nn.Linear(d_model, d_model)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Weigh all points alike, and put point k of each head k pixels out along its own ray."""
        for layer in (self.sampling_offsets, self.attention_weights):
            nn.init.zeros_(layer.weight)
        for layer in (self.value_proj, self.output_proj):
            nn.init.xavier_uniform_(layer.weight)
        for layer in (self.attention_weights, self.value_proj, self.output_proj):
            nn.init.zeros_(layer.bias)
        angles = [2 * math.pi * head / self.n_heads for head in range(self.n_heads)]
        rays = torch.tensor([(math.cos(angle), math.sin(angle)) for angle in angles])
        rays /= rays.abs().amax(1, keepdim=True)  # Out to the unit square.
        offsets = rays[:, None, None] * torch.arange(1, self.n_points + 1)[:, None]
        with torch.no_grad():
            self.sampling_offsets.bias.copy_(offsets.repeat(1, self.n_levels, 1, 1).flatten())

    # The name by which Deformable DETR's transformer calls it.
    _reset_parameters = reset_parameters

    def forward(
        self,
        query: Tensor,
        reference_points: Tensor,
        input_flatten: Tensor,
        input_spatial_shapes: Shapes,
        input_level_start_index: Starts = None,
        input_padding_mask: Tensor | None = None,
    ) -> Tensor:
        """Return `(N, Q, d_model)`.

        Args:
            query: Shape `(N, Q, d_model)`.
            reference_points: Shape `(N, Q, n_levels, 2)` for points (x, y), around which offsets
                count in pixels, or `(N, Q, n_levels, 4)` for boxes (x, y, w, h), in which
                `n_points` reaches the edge. All run from 0 to 1; the level axis may be 1.
            input_flatten: Shape `(N, S, d_model)`: the pixels of all levels.
            input_spatial_shapes: Each level's `(H, W)`.
            input_level_start_index: If given, it is checked against the shapes.
            input_padding_mask: Shape `(N, S)`; True marks padding.
        """
        self._check(query, reference_points, input_flatten, input_padding_mask)
        value = self.value_proj(input_flatten)
        if input_padding_mask is not None:
            value = value.masked_fill(input_padding_mask[..., None], 0)
        layout = (self.n_heads, self.n_levels, self.n_points)
        logits = self.attention_weights(query).unflatten(2, (self.n_heads, -1))
        weights = logits.softmax(-1).unflatten(3, layout[1:])

        # Half precision cannot tell the pixels of a wide level apart.
        real = torch.promote_types(value.dtype, torch.float32)
        offsets = self.sampling_offsets(query).unflatten(2, (*layout, 2)).to(real)
        anchors = reference_points.to(real)[:, :, None, :, None]
        if reference_points.shape[-1] == 2:
            shapes = torch.as_tensor(input_spatial_shapes, device=query.device)
            check_shape(_NAME, "input_spatial_shapes", shapes, (self.n_levels, 2))
            locations = anchors + offsets / replicated_like(shapes.flip(1)[:, None], offsets)
        else:
            locations = anchors[..., :2] + offsets * anchors[..., 2:] * (0.5 / self.n_points)
        attended = ms_deform_attn(
            value.unflatten(2, (self.n_heads, -1)),
            input_spatial_shapes,
            locations,
            weights,
            level_start_index=input_level_start_index,
        )
        output: Tensor = self.output_proj(attended)
        return output

    def _check(self, query: Tensor, anchors: Tensor, pixels: Tensor, mask: Tensor | None) -> None:
        check_floating(_NAME, "query", query)
        check_floating(_NAME, "reference_points", anchors)
        check_floating(_NAME, "input_flatten", pixels)
        check_shape(_NAME, "query", query, ("N", "Q", self.d_model))
        batch, queries, _ = query.shape
        check_shape(_NAME, "input_flatten", pixels, (batch, "S", self.d_model))
        if mask is not None:
            check_shape(_NAME, "input_padding_mask", mask, pixels.shape[:2])
        allowed = (batch, 1), (queries, 1), (self.n_levels, 1), (2, 4)
        if anchors.ndim != 4 or not all(map(operator.contains, allowed, anchors.shape)):
            raise ValueError(
                f"{_NAME}: reference_points must have shape ({batch}, {queries}, {self.n_levels}, "
                f"2 or 4), got {tuple(anchors.shape)}."
            )
