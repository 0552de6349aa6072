"""CUDA graph replay. Without it, kernel launches dominate the time of a small network."""

import threading
from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor


class CaptureContext:
    """Its graphs share a memory pool, so each may be replayed only until the next is captured."""

    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device)
        self.latest_graph: torch.cuda.CUDAGraph | None = None


class CudaGraphRunner:
    """Captures `function` after `warmup_calls` eager calls, and replays it from then on.

    In the eager calls, libraries select their kernels and optimizers allocate their state.
    """

    def __init__(
        self,
        function: Callable[[], Tensor],
        context: CaptureContext,
        warmup_calls: int,
        generator: torch.Generator | None = None,
    ) -> None:
        self.function = function
        self.context = context
        self.warmup_calls = warmup_calls
        self.call_count = 0
        self.graph = torch.cuda.CUDAGraph()
        if generator is not None:
            self.graph.register_generator_state(generator)

    def __call__(self) -> Tensor:
        """The next call overwrites the result."""
        self.call_count += 1
        is_capturing = self.call_count == self.warmup_calls + 1
        if self.call_count <= self.warmup_calls or is_capturing:
            side_stream = self.context.stream
            main_stream = torch.cuda.current_stream(side_stream.device)
            side_stream.wait_stream(main_stream)
            with torch.cuda.stream(side_stream):
                self.result = self._capture() if is_capturing else self.function()
            main_stream.wait_stream(side_stream)
        if self.call_count > self.warmup_calls:
            self.graph.replay()
        return self.result

    def _capture(self) -> Tensor:
        # `torch.cuda.graph` would first empty the memory cache, which takes longer than sampling.
        pool = self.context.latest_graph.pool() if self.context.latest_graph else None
        self.graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            result = self.function()
        finally:
            self.graph.capture_end()
        self.context.latest_graph = self.graph
        return result


def capture_denoiser(
    denoise: Callable[[Tensor, Tensor], Tensor], like: Tensor
) -> Callable[[Tensor, float], Tensor]:
    """Wrap `denoise` in a CUDA graph, for one chain of states that are shaped as `like`."""
    static_state = like.new_empty(like.shape)
    static_sigma = like.new_empty(1)
    context = _get_capture_context(like.device, threading.get_ident())
    runner = CudaGraphRunner(lambda: denoise(static_state, static_sigma), context, warmup_calls=1)

    def replay(state: Tensor, sigma: float) -> Tensor:
        static_state.copy_(state)
        static_sigma.fill_(sigma)
        return runner().clone()

    return replay


@lru_cache(maxsize=8)
def _get_capture_context(device: torch.device, thread_id: int) -> CaptureContext:
    return CaptureContext(device)
