"""Times the model's first layers on made-up weights, so that a cluster can be planned before any are loaded."""

import statistics
import time
from itertools import accumulate
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from infercore import EngineConfig, Row, Shard
from infercore.contract import Costs
from infercore.models import DecoderSpec
from infercore_onnx.cache import KVCache
from infercore_onnx.decoder import Decoder
from infercore_onnx.layout import Layout
from infercore_onnx.precision import Precision
from infercore_onnx.session import open_session

_ENOUGH_BYTES, _MOST_BYTES = 96 * 2**20, 2**30
_ROUNDS = 25
_HARMLESS = 0x38, 0x3C  # any four such bytes are a small float that is not subnormal


def read_speed(spec: DecoderSpec, costs: Costs, precision: Precision, config: EngineConfig) -> float | None:
    """Return the bytes of weights that decoding reads in a second, or None for a model that is small or awkward."""
    sizes = list(accumulate(layer.weight_bytes for layer in costs.layers[:-1]))  # the last would bring the LM head
    count = next((index for index, size in enumerate(sizes, 1) if size >= _ENOUGH_BYTES), 0)
    is_simple = costs.device == "cpu" and not spec.features & {"bidirectional", "layer_inputs"}
    if not (is_simple and count and sizes[count - 1] <= min(_MOST_BYTES, config.free_memory // 4)):
        return None
    from infercore_onnx.graph import build_graph  # slow to import

    layout, seconds = Layout(spec, Shard(config.model_id, 0, count - 1, spec.n_layers), precision), []
    random = np.random.default_rng(0)  # ONNX Runtime would keep equal matrices once
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        for part in layout.graph_parts:
            random.integers(*_HARMLESS, part.size, np.uint8).tofile(Path(folder, part.file_name))
        (graph := Path(folder, "graph.onnx")).write_bytes(build_graph(spec, layout))
        session = open_session(graph, costs.device, config.threads, shares_cores=False, is_brief=True)
        decoder = Decoder(session, KVCache(layout.cache_shapes, _ROUNDS, 1), layout)
        for position in range(_ROUNDS):
            started = time.perf_counter()
            decoder.run((Row("trial", position, 1),), {"hidden": np.ones((1, spec.hidden_size), np.float32)}, None)
            seconds.append(time.perf_counter() - started)
    return sum(layer.read_bytes for layer in costs.layers[:count]) / statistics.median(seconds)
