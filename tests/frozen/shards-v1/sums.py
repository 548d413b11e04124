import kernelgate as kg
from kernelgate import references as ref

SUM = {"op": ref.row_sum(dtype="f32"), "source": "sum.cl", "served": [{"rows": 2, "n": 4}]}


@kg.kernel(**SUM)
def plain(image, x, y, rows, n):
    image.sum[rows, 1](x, y, n)


@kg.kernel(**SUM, variants={"threads": [1, 2]})
def tuned(image, x, y, rows, n, threads):
    image.sum[rows, threads](x, y, n)
