"""What `slotfuse train` and `slotfuse check` say about the device and the backends."""

import torch

from slotfuse.backend import Toolkit, current_backend, gpu_obstacle, triton_toolkit


def describe_device(device: torch.device) -> str:
    if device.type == "cpu":
        threads = torch.get_num_threads()
        return f"cpu ({threads} thread{'s' if threads > 1 else ''})"
    gpu = torch.cuda.get_device_properties(device)
    return f"{device} ({gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB)"


def chosen_backend(toolkit: Toolkit, device: torch.device) -> tuple[str, str]:
    """The backend that an op of `toolkit` takes on `device`, within its size limits, and why."""
    backend = current_backend()
    if backend == "reference":
        return "reference", "SLOTFUSE_BACKEND asks for it"
    if backend == "auto" and toolkit is triton_toolkit and device.type != "cuda":
        return "reference", str(gpu_obstacle(device))
    if obstacle := toolkit(device):
        return "reference" if backend == "auto" else "none", obstacle
    if backend == "kernel":
        return "kernel", "SLOTFUSE_BACKEND asks for it"
    return "kernel", f"it runs on this {'GPU' if device.type == 'cuda' else 'CPU'}"
