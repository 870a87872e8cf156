"""Quantised checkpoints, written from each format's published layout, and dequantised here in NumPy."""

import json
import re

import ml_dtypes
import numpy as np
import torch
from safetensors.torch import load_file, save_file

BLOCK = 128
AWQ_GROUP = 32
AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)

# What DeepSeek's releases quantise. V4's compressors, the routers, the embedding and the head stay as they are.
_QUANTISED = re.compile(r"(?<!compressor)\.(\w+_proj(_with_mqa)?|w[123]|w[qo]_[ab]|wkv)\.weight$")


def _tensor(values, dtype):
    return torch.from_numpy(np.ascontiguousarray(values).view(np.uint8)).view(dtype)


def _blockwise(weight, block, top, cast, powers_of_two=False):
    """Returns the codes, the scales and the values that they stand for."""
    blocks = [-(-size // step) for size, step in zip(weight.shape, block, strict=True)]
    padded = np.pad(weight, [(0, -size % step) for size, step in zip(weight.shape, block, strict=True)])
    largest = np.abs(padded).reshape(blocks[0], block[0], blocks[1], block[1]).max(axis=(1, 3))
    # The factor makes neighbouring scales differ even when they are powers of two.
    scales = largest / top * 2 ** (np.indices(blocks).sum(axis=0) % 2)
    scales = (2 ** np.ceil(np.log2(scales)) if powers_of_two else scales).astype(np.float32)
    each = scales.repeat(block[0], axis=0).repeat(block[1], axis=1)[: len(weight), : weight.shape[1]]
    codes = ((weight / each).round() if cast is np.int8 else weight / each).astype(cast)
    return codes, scales, codes.astype(np.float32) * each


def fp8_block(weight):
    codes, scales, values = _blockwise(weight, (BLOCK, BLOCK), 448, ml_dtypes.float8_e4m3fn)
    return {"weight": _tensor(codes, torch.float8_e4m3fn), "weight_scale_inv": torch.from_numpy(scales)}, values


def fp8_e8m0(weight):
    codes, scales, values = _blockwise(weight, (BLOCK, BLOCK), 448, ml_dtypes.float8_e4m3fn, powers_of_two=True)
    return {"weight": _tensor(codes, torch.float8_e4m3fn), "scale": _e8m0(scales)}, values


def fp4(weight):
    codes, scales, values = _blockwise(weight, (1, 32), 6, ml_dtypes.float4_e2m1fn, powers_of_two=True)
    halves = codes.view(np.uint8)
    return {"weight": _tensor(halves[:, 0::2] | halves[:, 1::2] << 4, torch.int8), "scale": _e8m0(scales)}, values


def _e8m0(scales):
    return _tensor((np.log2(scales) + 127).astype(np.uint8), torch.float8_e8m0fnu)


def int8_block(weight):
    codes, scales, values = _blockwise(weight, (BLOCK, BLOCK), 127, np.int8)
    return {"weight": torch.from_numpy(codes), "weight_scale_inv": torch.from_numpy(scales)}, values


def int8_channel(weight):
    codes, scales, values = _blockwise(weight, (1, weight.shape[1]), 127, np.int8)
    return {"weight": torch.from_numpy(codes), "weight_scale": torch.from_numpy(scales)}, values


def awq(weight):
    groups = weight.T.reshape(-1, AWQ_GROUP, len(weight))
    scales = (np.ptp(groups, axis=1, keepdims=True) / 15).astype(np.float16)
    zeros = (-groups.min(axis=1, keepdims=True) / scales).round().clip(0, 15)
    codes = ((groups / scales).round() + zeros).clip(0, 15)

    def pack(numbers):
        eights = numbers.astype(np.uint32).reshape(-1, len(weight) // 8, 8)
        return _tensor(sum(eights[..., row] << np.uint32(4 * at) for at, row in enumerate(AWQ_ORDER)), torch.int32)

    values = ((codes - zeros) * scales.astype(np.float32)).reshape(weight.T.shape).T
    return {"qweight": pack(codes), "qzeros": pack(zeros), "scales": torch.from_numpy(scales[:, 0])}, values


_BLOCKS = {"activation_scheme": "dynamic", "weight_block_size": [BLOCK, BLOCK]}
# The `quantization_config`, the format of dense weights, and that of routed experts.
FORMATS = {
    "fp8": (_BLOCKS | {"quant_method": "fp8", "fmt": "e4m3"}, fp8_block, fp8_block),
    "int8 block": (_BLOCKS | {"quant_method": "blockwise_int8"}, int8_block, int8_block),
    "int8 channel": (None, int8_channel, int8_channel),
    "awq": (
        {"quant_method": "awq", "bits": 4, "group_size": AWQ_GROUP, "version": "gemm", "zero_point": True},
        awq,
        awq,
    ),
    "fp4": (_BLOCKS | {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0"}, fp8_e8m0, fp4),
}


def read(folder):
    return load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())


def write(folder, tensors, config):
    folder.mkdir(exist_ok=True)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def quantise(source, name, folder):
    """Returns a quantised copy of the checkpoint, and a float32 one of the values that it stands for."""
    (tensors, config), (declared, dense, routed) = read(source), FORMATS[name]
    stored, dequantised = {}, {}
    for key, tensor in tensors.items():
        if _QUANTISED.search(key) and "weights_proj" not in key:
            parts, values = (routed if ".experts." in key else dense)(tensor.float().numpy())
            stored |= {key.removesuffix("weight") + part: value for part, value in parts.items()}
            dequantised[key] = torch.from_numpy(values.astype(np.float32))
        else:
            stored[key] = dequantised[key] = tensor
    quantised = write(folder / "quantised", stored, config | ({"quantization_config": declared} if declared else {}))
    return quantised, write(folder / "dequantised", dequantised, config | {"dtype": "float32"})


def as_deepseek_releases_v4(folder):
    """Rewrite what `save_pretrained` wrote with the tensor names and config keys of a release, MTP module and all."""
    tensors, config = read(folder)
    renamed = {}
    for name, tensor in tensors.items():
        name = name.removeprefix("model.").replace("embed_tokens", "embed").replace("hc_head.hc_", "hc_head_")
        renamed[name.replace(".attn.norm.", ".attn.kv_norm.")] = tensor
    renamed["mtp.0.e_proj.weight"] = torch.ones(2, 2)

    rates, rope = config.pop("compress_rates"), config.pop("rope_parameters")["compress"]
    yarn = {key: rope[key] for key in ("factor", "original_max_position_embeddings", "beta_fast", "beta_slow")}
    del config["partial_rotary_factor"]
    config |= {
        "compress_ratios": [rates.get(kind, 0) for kind in config.pop("layer_types")] + [0],
        "num_hash_layers": config.pop("mlp_layer_types").count("hash_moe"),
        "rope_scaling": yarn | {"type": "yarn"},
        "torch_dtype": config.pop("dtype"),
        "topk_method": "noaux_tc",
    }
    return write(folder, renamed, config)
