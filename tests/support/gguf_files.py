"""Changed copies of GGUF files, made with the gguf package alone."""

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from support import exports

#: The sizes of a tiny model whose rows are whole blocks of every type.
BLOCK_SIZES = {"hidden_size": 256, "intermediate_size": 256, "moe_intermediate_size": 256, "head_dim": 64}
#: The places of a block's float16 scales, if they are not its first two bytes.
_SCALES_AT = {"Q2_K": (80, 82), "Q3_K": (108,), "Q6_K": (208,), "TQ2_0": (64,)}
_SCALES_AT |= dict.fromkeys(["Q4_1", "Q5_1", "Q4_K", "Q5_K"], (0, 2))


def written(folder, family, tokenizer="gpt-2", scheme=None, **changes):
    """The file of a tiny model, in float32 unless it is packed with `scheme`."""
    model = exports.tiny(family, **changes)
    model = model if scheme is None else exports.pack(model, scheme, table=scheme)
    return exports.export(exports.saved(folder / family, model, tokenizer and exports.tokenizer(tokenizer))).path


def contents(path):
    """A file's metadata as `(value, type)` by key, and its tensors as `(array, type)` by name."""
    reader = gguf.GGUFReader(path)
    values = {key: (f.contents(), f.types[0]) for key, f in reader.fields.items() if not key.startswith("GGUF.")}
    return values, {tensor.name: (np.array(tensor.data), tensor.tensor_type) for tensor in reader.tensors}


def rewritten(source, path, values=None, tensors=None, **options):
    """A copy of a file with other `values`, of which None removes one. `tensors` changes those in place."""
    old, arrays = contents(source)
    if tensors:
        tensors(arrays)
    for key, value in (values or {}).items():
        old[key] = value, gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value or "")
    writer = gguf.GGUFWriter(path, old.pop("general.architecture")[0], **options)
    for key, (value, kind) in old.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.BOOL if type(value) is bool else kind)
    for name, (array, kind) in arrays.items():
        writer.add_tensor(name, array, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def random_blocks(kind, shape, seed=0):
    """A tensor of a quantized type with random codes, and with scales that make its weights small."""
    columns, size = gguf.GGML_QUANT_SIZES[Type[kind]]
    random = np.random.default_rng(seed)
    blocks = random.integers(0, 256, (np.prod(shape) // columns, size), dtype=np.uint8)
    if kind == "MXFP4":
        blocks[:, 0] = random.integers(118, 122, len(blocks))
    elif kind == "IQ1_M":
        blocks[:, -1] = blocks[:, -1] & 0x0F | 0x10
    else:
        for place in _SCALES_AT.get(kind, (0,)):
            # Many of these are subnormal, so that no eighth of them is a float16.
            scales = random.uniform(2e-5, 1e-4, len(blocks)).astype(np.float16)
            blocks[:, place : place + 2] = scales[:, None].view(np.uint8)
    return blocks.reshape(*shape[:-1], -1), Type[kind]


def as_floats(arrays):
    """A `tensors` for `rewritten` that decodes every tensor with the gguf package."""
    arrays.update({name: (gguf.dequantize(*pair), Type.F32) for name, pair in arrays.items()})
