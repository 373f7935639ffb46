"""mmcv's deformable attention layer."""

from typing import Any

from torch import Tensor, nn

from nthgrad.compat._mmcv.spellings import also_spelled
from nthgrad.deformable._attention.function import Shapes, Starts
from nthgrad.nn import MSDeformAttn


class MultiScaleDeformableAttention(MSDeformAttn):
    """`nthgrad.nn.MSDeformAttn` with dropout and a residual. It loads mmcv's `state_dict`.

    `im2col_step` has no effect, and `norm_cfg` has none in mmcv either.
    """

    def __init__(
        self,
        embed_dims: int = 256,
        num_heads: int = 8,
        num_levels: int = 4,
        num_points: int = 4,
        im2col_step: int = 64,
        dropout: float = 0.1,
        batch_first: bool = False,
        norm_cfg: Any = None,
        init_cfg: None = None,
        value_proj_ratio: float = 1.0,
    ) -> None:
        name, width = type(self).__name__, int(embed_dims * value_proj_ratio)
        super().__init__(embed_dims, num_levels, num_heads, num_points)
        if init_cfg is not None:
            raise ValueError(f"{name}: init_cfg must be None, got {init_cfg!r}.")
        if width < 1 or width % num_heads:
            raise ValueError(
                f"{name}: value_proj_ratio must give a multiple of num_heads, got {width}."
            )
        self.embed_dims, self.num_heads = embed_dims, num_heads
        self.num_levels, self.num_points = num_levels, num_points
        self.im2col_step, self.batch_first, self.norm_cfg = im2col_step, batch_first, norm_cfg
        self.dropout = nn.Dropout(dropout)
        self.value_proj, self.output_proj = (
            nn.Linear(embed_dims, width),
            nn.Linear(width, embed_dims),
        )
        self.init_weights()

    def init_weights(self) -> None:
        self.reset_parameters()

    @also_spelled(residual="identity")
    def forward(  # type: ignore[override]
        self,
        query: Tensor,
        key: Tensor | None = None,
        value: Tensor | None = None,
        identity: Tensor | None = None,
        query_pos: Tensor | None = None,
        key_padding_mask: Tensor | None = None,
        reference_points: Tensor | None = None,
        spatial_shapes: Shapes | None = None,
        level_start_index: Starts = None,
        **kwargs: Any,
    ) -> Tensor:
        """Return `identity` plus what `query + query_pos` finds in `value`. None means `query`.

        Those four have the batch second, unless `batch_first`. `key` and `kwargs` are not used.
        """
        if reference_points is None or spatial_shapes is None:
            raise TypeError(
                f"{type(self).__name__}: give reference_points and spatial_shapes, got None."
            )
        batch = 0 if self.batch_first else 1
        asked = (query if query_pos is None else query + query_pos).movedim(batch, 0)
        pixels = (query if value is None else value).movedim(batch, 0)
        levels = spatial_shapes, level_start_index
        found = super().forward(asked, reference_points, pixels, *levels, key_padding_mask)
        dropped: Tensor = self.dropout(found.movedim(0, batch))
        return dropped + (query if identity is None else identity)
