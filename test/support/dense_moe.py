"""Random experts in each stored form, and the dense result that they should give.

It shares nothing with the stand-in kernels. They decode what is stored; this encodes values that it already has.
"""

import torch

from support.checkpoints import VOCABULARY

EXPERTS, TOP_K, SCALE = 8, 2, 2.5
# DeepEP and DeepGEMM take no smaller sizes on a GPU, and MegaMoE none anywhere.
HIDDEN, WIDTH = (2048, 512) if torch.cuda.device_count() else (512, 128)


def random_fp4(rows, columns):
    """(values, their bytes), from a sign, two bits of exponent and one of mantissa."""
    sign, exponent, mantissa = (torch.randint(top, (rows, columns)) for top in (2, 4, 2))
    size = torch.where(exponent == 0, mantissa / 2, (1 + mantissa / 2) * 2.0 ** (exponent - 1))
    nibbles = 8 * sign + 2 * exponent + mantissa
    return size * (1 - 2 * sign), (nibbles[:, 0::2] + 16 * nibbles[:, 1::2]).to(torch.uint8)


def random_tokens(count):
    """FP4 holds them exactly, so that its rounding does not hide a wrong scale."""
    values = random_fp4(count, HIDDEN)[0]
    values[:, ::16] = torch.where(values[:, ::16] < 0, -6, 6)
    return values


def _matrix(form, rows, columns, size):
    """(its values, {suffix: what a checkpoint has}). size: a power of two, which is the expert's own."""
    if form == "bf16":
        weight = (torch.randn(rows, columns) * columns**-0.5).bfloat16()
        return weight.float(), {"weight": weight}
    if form == "fp8":
        weight = torch.randn(rows, columns).to(torch.float8_e4m3fn)
        scales = 4 ** (torch.rand(rows // 128, columns // 128) - 0.5) * columns**-0.5
        return weight.float() * scales.kron(torch.ones(128, 128)), {"weight": weight, "weight_scale_inv": scales}
    values, packed = random_fp4(rows, columns)
    if form == "fp4":
        scales = 2.0 ** torch.randint(-7, -4, (rows, columns // 32))
        return values * scales.kron(torch.ones(1, 32)), {"weight": packed.view(torch.int8), "weight_scale_inv": scales}
    outer = size * columns**-0.5 / 3
    scales = ((0.5 + torch.rand(rows, columns // 16)) / size).to(torch.float8_e4m3fn)
    stored = {"weight": packed, "weight_scale": scales, "weight_scale_2": outer, "input_scale": size / 16}
    return values * scales.float().kron(torch.ones(1, 16)) * outer, stored


class DenseMoE:
    """stored: [expert][shard] what a checkpoint has. The shared expert is the last."""

    def __init__(self, seed, form, shared_form, scoring, limit):
        torch.manual_seed(seed)
        self._scoring, self._limit = scoring, limit or torch.inf
        self.router, self.bias = (torch.randn(EXPERTS, HIDDEN) * HIDDEN**-0.5).bfloat16(), torch.zeros(EXPERTS)
        # Most routes go to experts 4 and 0.
        self.bias[[0, 4]] = torch.tensor([0.3, 2.0])
        self.hashed = (torch.rand(VOCABULARY, EXPERTS) + self.bias).topk(TOP_K).indices
        shapes = {"w1": (WIDTH, HIDDEN), "w3": (WIDTH, HIDDEN), "w2": (HIDDEN, WIDTH)}
        experts = [
            {shard: _matrix(each, *shape, size) for shard, shape in shapes.items()}
            for each, size in zip([form] * EXPERTS + [shared_form], 2.0 ** (torch.randperm(9) - 4), strict=True)
        ]
        self.stored = [{shard: stored for shard, (_, stored) in expert.items()} for expert in experts]
        self._matrices = [torch.stack([expert[shard][0] for expert in experts]) for shard in shapes]

    def __call__(self, hidden, token_ids=None):
        """Returns the output, and each token's experts. token_ids: for a hash-routed layer."""
        logits = hidden @ self.router.float().T
        scores = logits.sigmoid() if self._scoring == "sigmoid" else logits.exp().log1p().sqrt()
        chosen = (scores + self.bias).topk(TOP_K).indices if token_ids is None else self.hashed[token_ids]
        mix = torch.zeros_like(scores).scatter_(1, chosen, scores.gather(1, chosen))
        mix = torch.cat((SCALE * mix / mix.sum(dim=1, keepdim=True), torch.ones(len(mix), 1)), 1)
        gate, up = ((hidden @ matrix.mT).clip(max=self._limit) for matrix in self._matrices[:2])
        inner = gate / (1 + (-gate).exp()) * up.clip(min=-self._limit)
        return torch.einsum("te,eth->th", mix, inner @ self._matrices[2].mT), chosen
