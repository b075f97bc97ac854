import pytest
from expecttest import assert_expected_inline

from qops.bench.results import Row, read_csv, totals, write_csv
from qops.bench.table import table

TIMES = {  # on two layers, at M = 1 and M = 64
    "qops int4": [(1, 4), (3, 6)],
    "cublas": [(4, 5), (8, 10)],
    "marlin": [(2, 9), (4, 11)],
    "machete": [(3, 5), (None, 7)],
    "floor": [(1, 2), (1, 2)],
}
ROWS = [
    Row(name, k, 64, m, us, host_us=12.5 if name == "cublas" else None)
    for name, layers in TIMES.items()
    for k, times in zip((128, 256), layers, strict=True)
    for m, us in zip((1, 64), times, strict=True)
    if us is not None
]


def test_a_sum_that_lacks_a_layer_is_left_out():
    assert totals(ROWS)["machete"] == {64: 12}


def test_table():
    assert_expected_inline(
        table(ROWS, "Two layers"),
        """\
Two layers

| us at M =              |     1 |    64 | host/call |
|------------------------|-------|-------|-----------|
| qops int4              |   4.0 |  10.0 |           |
| cublas                 |  12.0 |  15.0 |      12.5 |
| marlin                 |   6.0 |  20.0 |           |
| machete                |     - |  12.0 |           |
| floor                  |   2.0 |   4.0 |           |
|                        |       |       |           |
| qops int4 vs cublas    | 3.00x | 1.50x |           |
| qops int4 vs best peer | 1.50x | 1.20x |           |
""",
    )


def test_the_plot_is_drawn_from_the_csv(tmp_path):
    pytest.importorskip("matplotlib")
    from qops.bench.plot import plot

    write_csv(ROWS, tmp_path / "times.csv")
    speedup, _ = plot(read_csv(tmp_path / "times.csv")).axes
    assert {line.get_label(): line.get_xydata().tolist() for line in speedup.lines} == {
        "qops int4": [[1, 3], [64, 1.5]],
        "cublas": [[1, 1], [64, 1]],
        "marlin": [[1, 2], [64, 0.75]],
        "machete": [[64, 1.25]],
        "floor": [[1, 6], [64, 3.75]],
    }
