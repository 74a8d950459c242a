from passport.model.classes import CLASSES
from passport.model.panel import Panel

ODD_SIZES = {"dense_linear": [1, 37, 130], "all_pairs": [2, 129, 1031], "fft": [1, 1024, 1500]}


def panel(*probes, **settings):
    return Panel.model_validate({"name": "test", "budget_s": 0.01, "probe": probes} | settings)


def every_kernel(largest=70_001):
    """All classes and dtypes, at sizes that leave a remainder in any vector, tile or block."""
    dtypes = ["float32", "float64"]
    sizes = [1, 2, 17, 4099, largest]
    return panel(
        *({"class": name, "dtypes": dtypes, "sizes": ODD_SIZES.get(name, sizes)} for name in CLASSES),
        {"class": "dense_linear", "op": "gemv", "dtypes": dtypes, "sizes": [1, 77]},
        {"class": "dense_linear", "shapes": [[5, 300, 33], [70, 3, 1]]},
        {"class": "dense_linear", "dtypes": ["float16", "bfloat16", "tf32"], "sizes": [72]},
    )


TINY = panel({"class": "dense_linear", "sizes": [64, 256]}, siblings=False, reserve_s=2)
