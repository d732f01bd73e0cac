"""What PyTorch gets from the card: the ceilings for generation and for prefill."""

from collections.abc import Callable

import torch


def seconds(work: Callable[[], object]) -> float:
    """The mean of twenty runs, after three."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for run in range(23):
        if run == 3:
            start.record()
        work()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 20e3


source = torch.rand(1 << 29, device="cuda")
target = torch.empty_like(source)
copied = 2 * source.nbytes / seconds(lambda: target.copy_(source))

inputs = torch.randn(512, 4096, device="cuda", dtype=torch.float16)
weights = torch.randn(14336, 4096, device="cuda", dtype=torch.float16)
flops = 2 * 512 * weights.numel() / seconds(lambda: inputs @ weights.T)
print(f"a copy reads and writes {copied / 1e9:.0f} GB/s", end=", ")
print(f"and an F16 matmul of 512 by 4096 by 14336 does {flops / 1e12:.0f} TFLOP/s")
