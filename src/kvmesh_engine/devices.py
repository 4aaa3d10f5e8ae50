"""What differs between the CPU and a GPU."""

import re

import psutil
import torch

from kvmesh.errors import SetupError
from kvmesh_engine.config import DISK, StreamConfig
from kvmesh_engine.logs import logger

CPU = torch.device("cpu")

# Torch raises RuntimeError for a wrong shape too, which no other device would mend.
_DEVICE_FAULT = re.compile(r"\b(CUDA|HIP)\b|cublas|cudnn|out of memory|allocate memory", re.IGNORECASE)


def is_device_error(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | torch.AcceleratorError | MemoryError) or (
        isinstance(error, RuntimeError) and bool(_DEVICE_FAULT.search(str(error)))
    )


def synchronize(device: torch.device) -> None:
    """Waits for this thread's stream only, so that a copy on another one goes on."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def free_bytes(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().available


def used_bytes(device: torch.device) -> int:
    return torch.cuda.memory_allocated(device) if device.type == "cuda" else psutil.Process().memory_info().rss


def verify(config: StreamConfig) -> None:
    """Checks that each device exists, and logs what it is."""
    roles = {"weights": config.weights_device, "compute": config.compute_device, "fallback": config.fallback_device}
    for role, name in roles.items():
        if not name or name == DISK:
            continue
        device = torch.device(name)
        if device.type == "cpu":
            capability, memory = torch.backends.cpu.get_cpu_capability(), psutil.virtual_memory().total
        elif device.index < torch.cuda.device_count():
            card = torch.cuda.get_device_properties(device)
            name, capability, memory = f"{name} ({card.name})", f"{card.major}.{card.minor}", card.total_memory
        else:
            raise SetupError(
                f"the {role} device is {name}, but torch {torch.__version__} sees {torch.cuda.device_count()} GPUs"
            )
        logger().info("device", role=role, name=name, capability=capability, memory=memory)
