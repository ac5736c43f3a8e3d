"""The shape of a connector."""

from dataclasses import dataclass
from typing import ClassVar, Literal, get_args

ConnectorType = Literal["linear", "mlp", "pooled", "resampler"]
CONNECTOR_TYPES: tuple[ConnectorType, ...] = get_args(ConnectorType)


@dataclass(frozen=True)
class ConnectorConfig:
    connector_type: ConnectorType
    input_size: int
    hidden_size: int
    output_size: int
    grid: tuple[int, int]
    visual_token_count: int

    STORED_KEYS: ClassVar[dict[str, str]] = {
        "connector_type": "kind",
        "input_size": "input_width",
        "hidden_size": "hidden_width",
        "output_size": "output_width",
        "visual_token_count": "tokens",
    }

    def __post_init__(self) -> None:
        if self.connector_type not in CONNECTOR_TYPES:
            raise ValueError(f"unknown connector {self.connector_type!r}; choose from {', '.join(CONNECTOR_TYPES)}")
        if not isinstance(self.visual_token_count, int) or not 1 <= self.visual_token_count <= self.patch_count:
            raise ValueError(
                f"cannot pool {self.grid[0]}x{self.grid[1]} patches into tokens={self.visual_token_count}; "
                f"choose from 1 to {self.patch_count}"
            )

    @property
    def patch_count(self) -> int:
        return self.grid[0] * self.grid[1]

    @property
    def uses_mean_pooling(self) -> bool:
        return self.connector_type != "resampler" and self.visual_token_count < self.patch_count

    @classmethod
    def from_defaults(
        cls,
        input_size: int,
        output_size: int,
        grid: tuple[int, int],
        visual_token_count: int | None = None,
        connector_type: ConnectorType | None = None,
    ) -> ConnectorConfig:
        """Default to a quarter of the patches, and to LLaVA's MLP when every patch is a token."""
        rows, columns = grid
        connector_type = connector_type or ("mlp" if visual_token_count == rows * columns else "pooled")
        if visual_token_count is None:
            quarter = ((rows + 1) // 2) * ((columns + 1) // 2)
            visual_token_count = rows * columns if connector_type in ("linear", "mlp") else quarter
        # transformers' Llava projector requires hidden_size == output_size.
        hidden_size = output_size if connector_type == "mlp" else max(output_size, input_size)
        return cls(connector_type, input_size, hidden_size, output_size, grid, visual_token_count)
