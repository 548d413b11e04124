"""The reductions of Darknet's batch norm."""

from excerpts import lines, source

import kernelgate as kg

NORM = source("norm.cu", "#define BLOCK 512", lines("pjreddie/darknet", "src/blas_kernels.cu", (30, 48), (501, 528)))
IMAGES = {"served": [{"batch": 3, "filters": 4, "pixels": 1200}], "dims": {"pixels": kg.dim(tile=512)}}


@kg.op(x="batch filters pixels", out={"y": "filters"})
def filter_mean(f, x):
    return f.sum(x, "batch", "pixels") / (f.size("batch") * f.size("pixels"))


@kg.kernel(filter_mean(dtype="f32"), source=NORM, **IMAGES)
def mean(image, x, y, batch, filters, pixels):
    image.fast_mean_kernel[filters, 512](x, batch, filters, pixels, y)


@kg.op(x="batch filters pixels", dy="batch filters pixels", before="filters", out={"y": "filters"})
def scale_gradient(f, x, dy, before):
    return before + f.sum(x * dy, "batch", "pixels")


@kg.kernel(scale_gradient(dtype="f32"), source=NORM, inplace={"y": "before"}, **IMAGES)
def backward_scale(image, x, dy, y, batch, filters, pixels):
    image.backward_scale_kernel[filters, 512](x, dy, batch, filters, pixels, y)
