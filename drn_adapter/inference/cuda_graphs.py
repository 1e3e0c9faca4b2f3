"""Replay a function of many small kernels as one CUDA graph, since launching them takes longer than running them."""

import gc
import itertools
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, cast
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from drn_adapter.threads import is_only_gpu_thread

WARMUP_CALL_COUNT = 2  # Eager calls, which initialize libraries and fill caches.
MAX_SIGNATURE_COUNT = 64


class _CapturedGraph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Any]
    outputs: Any

    def replay(self, args: tuple[Any, ...]) -> Any:
        """Run the graph on `args`, and return a copy of its outputs."""
        for buffer, leaf in zip(self.inputs, tree_leaves(args), strict=True):
            if isinstance(leaf, Tensor):
                buffer.copy_(leaf)
        self.graph.replay()
        return tree_map_only(Tensor, Tensor.clone, self.outputs)


class _GraphCache:
    """The graphs that replay on one CUDA stream. They run one at a time, so they share a memory pool."""

    def __init__(self, device: torch.device) -> None:
        self.capture_stream = torch.cuda.Stream(device, priority=-1)
        self.graphs: dict[Hashable, _CapturedGraph | None] = {}  # `None`: the capture ran out of memory.
        self.call_counts: Counter[Hashable] = Counter()

    def get_or_capture_graph(
        self, function: Callable[..., Any], module: nn.Module, args: tuple[Any, ...]
    ) -> _CapturedGraph | None:
        """Return the graph for the signature of this call, capturing it if that is due and safe."""
        addresses = (tensor.data_ptr() for tensor in itertools.chain(module.parameters(), module.buffers()))
        signature = function, *addresses, *map(_describe_argument, tree_leaves(args))
        if signature not in self.graphs and is_only_gpu_thread():
            if len(self.call_counts) > MAX_SIGNATURE_COUNT:
                self.graphs.clear()
                self.call_counts.clear()
            self.call_counts[signature] += 1
            if self.call_counts[signature] > WARMUP_CALL_COUNT:
                try:
                    self.graphs[signature] = self._capture(function, module, args)
                except torch.OutOfMemoryError:  # An eager call can still use the allocator's cached blocks.
                    self.graphs[signature] = None
        return self.graphs.get(signature)

    @torch.inference_mode(False)  # A call outside inference mode must be able to write to the buffers.
    @torch.no_grad()
    def _capture(self, function: Callable[..., Any], module: nn.Module, args: tuple[Any, ...]) -> _CapturedGraph:
        """Unlike `torch.cuda.graph`, this neither synchronizes the device nor empties the allocator's cache."""
        args = tree_map_only(Tensor, Tensor.clone, args)
        graph = torch.cuda.CUDAGraph()
        pool = next((captured.graph.pool() for captured in self.graphs.values() if captured), None)
        with torch.cuda.stream(self.capture_stream), _suspend_garbage_collection():
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                outputs = function(module, *args)
            finally:
                graph.capture_end()
        return _CapturedGraph(graph, tree_leaves(args), outputs)


_lock = threading.Lock()
_caches: WeakKeyDictionary[nn.Module, dict[torch.cuda.Stream, _GraphCache]] = WeakKeyDictionary()


def call_with_cuda_graph[Result](function: Callable[..., Result], module: nn.Module, *args: Any) -> Result:
    """Return `function(module, *args)`. On CUDA, calls with a recurring signature replay a graph.

    During a capture, `torch.cuda.synchronize()` fails on every thread, so one starts only if `is_only_gpu_thread`.

    Args:
        function: A pure function that reads no value on the host, and no tensor but those of `module` and `args`.
        module: The weights, on the device of `args`. Its graphs are freed with it.
        *args: Tensors and hashable constants, in any nesting of tuples. A Python attribute of `module` that may
            change must be among them.
    """
    device = next(module.parameters()).device
    if device.type == "cuda":
        with _lock:
            caches = _caches.setdefault(module, {})
            stream = torch.cuda.current_stream(device)
            if stream not in caches:
                caches[stream] = _GraphCache(device)
            if graph := caches[stream].get_or_capture_graph(function, module, args):
                return cast(Result, graph.replay(args))
    return function(module, *args)


@contextmanager
def _suspend_garbage_collection() -> Iterator[None]:
    """A collection may destroy another model's graphs, which is illegal during a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _describe_argument(leaf: Any) -> Hashable:
    return (leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf
