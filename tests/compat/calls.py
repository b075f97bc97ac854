"""Checks that every adapter's tests make."""

import torch


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_product(y, x, w, weight_error=0.0):
    """Holds y to the float64 x @ w. `weight_error` is how far w itself may be from exact, relatively.

    The bound is that of `tests.support.weights.assert_linear`, for a dense [K, N] weight.
    """
    u = torch.finfo(x.dtype).eps / 2
    ref, norm = x.double() @ w.double(), (x.double().square() @ w.double().square()).sqrt()
    assert (y.shape, y.dtype) == (ref.shape, x.dtype)
    assert ((y - ref).abs() <= 4 * (u + weight_error) * norm + 2 * u * ref.abs()).all()


def traced(fn, **options):
    """One graph with no break. Inductor takes seconds a graph, so only some tests ask for it."""
    return torch.compile(fn, fullgraph=True, **{"backend": "aot_eager", **options})


def assert_replays(fn, x):
    """Capture fails if the call waits for the GPU."""
    graph = torch.cuda.CUDAGraph()
    fn(x)
    with torch.cuda.graph(graph):
        y = fn(x)
    x.normal_()
    graph.replay()
    assert_same(y, fn(x))
