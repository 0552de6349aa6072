"""Mixed precision."""

import torch


def use_mixed_precision(device: torch.device, on_cpu: bool = False) -> torch.autocast:
    """Enable bf16 on hardware that has it. `on_cpu` is for large inputs, where a CPU gains."""
    if device.type == "cuda":
        enabled = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        enabled = on_cpu and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    # Cached casts would be stale in a replayed CUDA graph.
    return torch.autocast(device.type, torch.bfloat16, enabled=enabled, cache_enabled=False)
