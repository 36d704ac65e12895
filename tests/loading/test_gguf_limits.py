"""Damaged GGUF files are refused by name, within limits on memory and work that the operating system enforces."""

import mmap
import struct
import sys
import warnings

import gguf
import psutil
import pytest
from support import exports
from support.gguf_files import written
from support.runs import Child

from hf_quant_plugin import CheckpointError, UnsupportedError, load
from hf_quant_plugin.checkpoint.limits import MAX_SIZE
from hf_quant_plugin.utils.memory import is_out_of_memory

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits a process's heap and its mappings")

UP = "blk.0.ffn_up.weight"
#: What a process may take beyond what it has. A loop over any of the counts below would take far more of both.
SPARE_BYTES, CPU_SECONDS = 256 << 20, 120


def outcomes_under_limits(folder, contents):
    """For each of these files, by its label: "refused" if the error names it, "loaded", or else what went wrong."""

    def outcome(path):
        try:
            load(path)
        except (CheckpointError, UnsupportedError) as error:
            if is_out_of_memory(error.__context__) or path.name not in str(error):
                return repr(error)
            return "refused"
        except Exception as error:
            return repr(error)
        return "loaded"

    def work():
        process, found = psutil.Process(), {}
        process.rlimit(psutil.RLIMIT_DATA, (process.memory_info().data + SPARE_BYTES,) * 2)
        process.rlimit(psutil.RLIMIT_CPU, (CPU_SECONDS,) * 2)
        with pytest.raises(OSError, match="memory"):
            mmap.mmap(-1, 2 * SPARE_BYTES, mmap.MAP_PRIVATE)
        warnings.simplefilter("ignore")
        for index, (label, content) in enumerate(contents.items()):
            (path := folder / f"bad{index}.gguf").write_bytes(content)
            found[label] = outcome(path)
            path.unlink()
        return found

    return Child(work).result()


def overwritten(data, place, number, code="<Q"):
    return data[:place] + struct.pack(code, number) + data[place + struct.calcsize(code) :]


def test_a_cut_header_and_huge_counts_lengths_and_shapes_are_refused(tmp_path):
    file = written(tmp_path, "llama3", "llama-bpe", exports.Q4_0)
    data = file.read_bytes()
    tokens = data.index(b"tokenizer.ggml.tokens") + len("tokenizer.ggml.tokens") + 8
    types = data.index(b"tokenizer.ggml.token_type") + len("tokenizer.ggml.token_type") + 8
    dimensions = data.index(UP.encode()) + len(UP)
    places = {"magic": 0, "version": 4, "tensors": 8, "keys": 16, "a key's length": 24}
    places |= {"an array's type": tokens - 4, "tokens": tokens, "a token's length": tokens + 8, "numbers": types}
    steps = {"dimensions": 0, "columns": 4, "rows": 12, "a tensor's type": 20, "offset": 24}
    places |= {name: dimensions + step for name, step in steps.items()}
    # The least of these passes the limit on the number of values, so that only the file's size can refute it.
    huge = (2**21 + 32, 2**40 + 2**30, 2**64 - 32)
    contents = {(name, number): overwritten(data, place, number) for name, place in places.items() for number in huge}
    sizes = (0, 3, 20, 1000, int(gguf.GGUFReader(file).data_offset), len(data) - 64)
    contents |= {("cut", size): data[:size] for size in sizes}
    assert outcomes_under_limits(tmp_path, contents) == dict.fromkeys(contents, "refused")


@pytest.mark.parametrize("family", ["gemma4", "granite4_hybrid_moe", "qwen3_5_moe"])
def test_a_huge_setting_is_refused_unless_it_costs_nothing(family, tmp_path):
    file = written(tmp_path, family, None)
    data, contents = file.read_bytes(), {}
    for key, field in gguf.GGUFReader(file).fields.items():
        if field.types[-1] in (gguf.GGUFValueType.UINT32, gguf.GGUFValueType.INT32) and not key.startswith("GGUF."):
            place = field.offset + sum(part.nbytes for part in field.parts[: field.data[0]])
            contents[key.partition(".")[2]] = overwritten(data, place, MAX_SIZE, "<I")
    outcomes = outcomes_under_limits(tmp_path, contents)
    assert {key: found for key, found in outcomes.items() if found not in ("refused", "loaded")} == {}
    assert {outcomes[key] for key in ("block_count", "embedding_length", "attention.head_count")} == {"refused"}
