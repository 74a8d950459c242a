"""The GPU benchmark's check of results must notice inputs that were mixed up."""

from itertools import combinations

import numpy as np
import pytest

from benchmarks.gpu_mix import EACH
from benchmarks.workloads import CLASS_OF, check, gemm, noise, own_input, pairs, scales

SIZES = {gemm: 64, pairs: 128}
each_body = pytest.mark.parametrize("body", CLASS_OF, ids=lambda body: body.__name__)


def inputs_of(body):
    tasks, pool = [(body, SIZES.get(body, 2**14))] * EACH["own"], noise(2**14)
    return [own_input(pool, task, scale) for task, scale in zip(tasks, scales(tasks), strict=True)]


@each_body
def test_swapping_any_two_inputs_fails_the_check(body):
    inputs = inputs_of(body)
    expected = [body(x) for x in inputs]
    for one, other in combinations(range(len(inputs)), 2):
        results = expected.copy()
        results[one], results[other] = body(inputs[other]), body(inputs[one])
        with pytest.raises(AssertionError):
            check(results, expected)


@each_body
def test_other_rounding_passes_the_check(body):
    inputs = inputs_of(body)
    check([body(x.astype(np.float64)) for x in inputs], [body(x) for x in inputs])
