"""A kernel and a class of one's own. The panel beside this file names it as a plugin:

passport sweep --panel examples/own_kernels.toml
"""

import numpy as np

import passport


# A sibling for a built-in op. It is checked against the same reference, and ranked with the others.
@passport.kernel("sum", "dot_with_ones", family="library", threaded=False)
def sum_by_dot(call):
    (x,) = call.inputs
    ones = np.ones_like(x)  # what happens before the return is not timed
    return lambda: np.dot(x, ones)


passport.kernel_class(
    "sorting",
    "sort",
    passport.Workload(
        inputs=lambda problem: [(problem.size,)],
        output=lambda problem: (problem.size,),
        reference=lambda problem, x: np.sort(x.astype(np.float64)),
        bound=lambda problem: 0.0,
    ),
    reference_size=2**20,
)


@passport.kernel("sort", "numpy", threaded=False)
@passport.kernel("sort", "cupy", backend="cuda", needs=("cupy",))
def sort(call):
    return lambda: np.sort(call.inputs[0])
