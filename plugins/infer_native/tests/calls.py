"""Calls of the kernels that tests compare across instruction sets. As a program, it makes those in a pickled list."""

import ctypes
import pickle
import sys
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from infercore.engine import cache_dir
from infercore.llm import EngineFactory
from infercore.models import BlockMatrix
from infercore.testing.rig import rigged
from infercore_native.layout import Entry
from infercore_native.libraries import choose_instructions, load_block_kernels, load_kernels, usable_instructions
from infercore_native.structures import Matmul


@cache
def usable():
    with TemporaryDirectory() as folder:
        return [each.name for each in usable_instructions(Path(folder))]


def built(instructions):
    return choose_instructions(instructions, folder := cache_dir() / "native"), folder


def multiplied(instructions, entry, room, x, libraries=None):
    kernels, x = load_kernels(*built(instructions)), np.ascontiguousarray(x, np.float32)
    y, blocks = np.empty((len(x), entry.rows), np.float32), np.empty(4 * len(x) * (entry.columns + 256), np.uint8)
    matrix = entry.described(room.ctypes.data, libraries or {})
    work = Matmul(ctypes.pointer(matrix), x.ctypes.data, y.ctypes.data, *y.shape, blocks.ctypes.data)
    kernels.multiply(ctypes.c_void_p(pool := kernels.open_pool(1)), 1, ctypes.byref(work))
    kernels.close_pool(pool)
    return y


def block_products(instructions, kind, data, x):
    """`data` is a matrix in a GGUF file's bytes."""
    from infercore_gguf.blocks import QUANTISED  # conftest.py must import this file without that plugin

    block_format = next(each for each in QUANTISED if each.name == kind)
    libraries = load_block_kernels(*built(instructions), [kind])
    source = BlockMatrix(block_format, x.shape[1], np.arange(len(data)), None)
    entry = Entry(len(data), x.shape[1], 8, 0, False, False, source)
    room = np.zeros(entry.size, np.uint8)
    libraries[kind].pack_blocks(ctypes.byref(entry.described(room.ctypes.data, libraries)), 0, len(data), data.ctypes)
    return multiplied(instructions, entry, room, x, libraries)


def packed(instructions, bits, weights, importance=1):
    """Return the entry and the bytes of a matrix in the engine's own format."""
    entry, weights = Entry(*weights.shape, bits, 0, False, False), np.ascontiguousarray(weights, np.float32)
    room, padded = np.zeros(entry.size, np.uint8), np.zeros(entry.columns + 64, np.float32)
    padded[: entry.columns] = importance
    matrix = entry.described(room.ctypes.data, {})
    load_kernels(*built(instructions)).pack(matrix, 0, entry.rows, weights.ctypes.data, padded.ctypes.data)
    return entry, room


def logits_of(instructions, model, tokens, cuts, options):
    factory = EngineFactory(model, engine="native", engine_options={"instructions": instructions}, **options)
    with rigged(factory, factory.whole) as rig:
        return np.concatenate([rig.infer("a", piece) for piece in np.split(np.array(tokens), cuts)])


if __name__ == "__main__":
    calls = pickle.loads((path := Path(sys.argv[1])).read_bytes())
    results = {key: globals()[name]("best", *arguments) for key, (name, *arguments) in calls.items()}
    path.write_bytes(pickle.dumps((usable(), results)))
