"""Stands in for NVML on a node with three cards of two models, which tell only their names."""

NVML_ERROR_LIBRARY_NOT_FOUND = NVML_ERROR_DRIVER_NOT_LOADED = -1


class NVMLError(Exception):
    value = 0


def _unsupported(*arguments):
    raise NVMLError("not supported")


_ANSWERS = {
    "nvmlInit": lambda: None,
    "nvmlDeviceGetCount": lambda: 3,
    "nvmlDeviceGetHandleByIndex": "GPU-{}".format,
    "nvmlDeviceGetHandleByUUID": str,
    "nvmlDeviceGetUUID": str,
    "nvmlDeviceGetName": lambda handle: "large" if handle == "GPU-2" else "small",
}


def __getattr__(name):
    if not name.lower().startswith("nvml"):
        raise AttributeError(name)
    return _ANSWERS.get(name, _unsupported)
