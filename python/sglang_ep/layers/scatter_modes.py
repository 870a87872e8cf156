"""Which tokens a rank holds at each stage of a decoder layer."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto


class ScatterMode(Enum):
    """With TP 4 and DP 2, where the first replica has tokens a, b and the second c, d, the ranks hold:

    SCATTERED       a     b     c     d
    TP_ATTN_FULL    ab    ab    cd    cd
    FULL            abcd  abcd  abcd  abcd
    """

    SCATTERED = auto()
    TP_ATTN_FULL = auto()
    FULL = auto()


@dataclass(frozen=True)
class LayerScatterModes:
    """The layouts of one layer. `residual` is the stream's between attention and the MLP."""

    input: ScatterMode
    attention: ScatterMode
    mlp: ScatterMode
    residual: ScatterMode
    output: ScatterMode

    @classmethod
    def derive(
        cls, layer: int, sparse: Sequence[bool], *, all_to_all: bool, dense_data_parallel: bool
    ) -> "LayerScatterModes":
        """sparse: whether each of the model's layers is MoE.

        all_to_all: MoE layers dispatch their own tokens. dense_data_parallel: dense MLPs are not sharded.
        """

        def stream_after(index: int) -> ScatterMode:
            needs_only_own_tokens = all_to_all if sparse[index] else dense_data_parallel
            return ScatterMode.SCATTERED if needs_only_own_tokens else ScatterMode.TP_ATTN_FULL

        if not 0 <= layer < len(sparse):
            raise ValueError(f"Layer {layer} is not one of the model's {len(sparse)}")
        residual = stream_after(layer)
        return cls(
            # The embedding gives, and the LM head takes, all of a replica's tokens.
            input=ScatterMode.TP_ATTN_FULL if layer == 0 else stream_after(layer - 1),
            attention=ScatterMode.TP_ATTN_FULL,
            mlp=ScatterMode.SCATTERED if residual is ScatterMode.SCATTERED else ScatterMode.FULL,
            residual=residual,
            output=ScatterMode.TP_ATTN_FULL if layer == len(sparse) - 1 else residual,
        )
