"""Right kernels for the block formats, which `block_linear.c` computes, and the faults that each can have."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from support.libraries import build

SOURCE = Path(__file__).with_name("block_linear.c").read_text()
ENUMS = [re.findall(r"\w+", names) for names in re.findall(r"enum {(.*?)}", SOURCE, re.DOTALL)]
BUFFERS = ("a", "a_scales", "a_global_scale", "b", "b_scales", "b_zeros", "b_g_idx", "b_global_scale")
GROUP = 32
FP8_TILES, FP8_ROWS = f"fp8_block(rows={GROUP}, columns={GROUP})", f"fp8_block(rows=1, columns={GROUP})"


@dataclass(frozen=True)
class Subject:
    """The formats of `a` and `b`, and the one to which the kernel quantises `a`."""

    b: str
    a: str = "plain"
    inside: str = "plain"
    dtype: str = "f32"
    sums: int = 0
    faults: tuple[str, ...] = ()
    options: dict = field(default_factory=dict)

    def choices(self, fault="none"):
        """The arguments of the library's `choose`."""
        formats = [ENUMS[0].index(macro(format)) for format in (self.a, self.b, self.inside)]
        return (*formats, self.sums, int("rounds" in self.options), ENUMS[1].index(fault))

    def declare(self, project, libraries, fault="none", m=2, n=8, k=512, more="", **options):
        dtypes = {name: format for name, format in (("a", self.a), ("b", self.b)) if format != "plain"}
        quantize = {} if self.inside == "plain" else {"a": self.inside}
        options = {"dtype": self.dtype, "dtypes": dtypes, "quantize": quantize, **self.options, **options}
        library = str(libraries[self.dtype])
        return project.declare(f"""
            @kg.kernel(ref.linear(**{options}), library={library!r}, served=[dict(m={m}, n={n}, k={k})], {more})
            def linear(lib, c, m, n, k, {", ".join(f"{name}=None" for name in BUFFERS)}):
                lib.choose{self.choices(fault)}
                lib.linear({", ".join(BUFFERS)}, c, m, n, k)
            """)


def build_libraries(project):
    """Build a library for each type that the subjects have."""
    return {
        dtype: build(project, f"lib{dtype}.so", SOURCE, f"-DT={name}", f"-DGROUP={GROUP}", "-g", "-lm", suffix=".c")
        for dtype, name in (("f32", "float"), ("f16", "_Float16"))
    }


def macro(format):
    return "fp8_rows" if format == FP8_ROWS else format.partition("(")[0]


LONG_SUMS = ("dropped_last_block", "half_accumulator")
ROUNDED = {"rounds": ["b"]}
SUBJECTS = {
    "q4_0": Subject("q4_0", faults=("nibble_order", "zero_off_by_one", *LONG_SUMS)),
    "q8_0 by q8_0 inside": Subject(
        "q8_0", inside="q8_0", sums=1, faults=("truncated_codes", "saturated_block", *LONG_SUMS)
    ),
    "q4_0 by q8_1": Subject("q4_0", a="q8_1", sums=1, faults=("half_of_the_sum", "zero_off_by_one", *LONG_SUMS)),
    "q4_0 by q8_1 inside": Subject("q4_0", inside="q8_1", sums=2, faults=("truncated_codes", *LONG_SUMS)),
    "q4_k by q8_1": Subject("q4_k", a="q8_1", faults=("nibble_order", "dropped_minimum")),
    "q4_k by q8_1 inside": Subject(
        "q4_k", inside="q8_1", sums=1, faults=("wrong_sub_scale", "dropped_minimum", "half_accumulator")
    ),
    "q6_k by q8_k": Subject("q6_k", a="q8_k", faults=("nibble_order", "zero_off_by_one")),
    "q6_k by q8_k inside": Subject("q6_k", inside="q8_k", faults=("wrong_sub_scale", "half_accumulator")),
    "gptq": Subject(
        f"gptq(group={GROUP}, act_order=True)",
        dtype="f16",
        options=ROUNDED,
        faults=("zero_off_by_one", "groups_in_order", *LONG_SUMS),
    ),
    "awq": Subject(f"awq(group={GROUP})", dtype="f16", faults=("nibble_order", "zero_off_by_one", "half_accumulator")),
    "mxfp4": Subject("mxfp4", dtype="f16", faults=("nibble_order", "zero_off_by_one", "half_accumulator")),
    "mxfp4 by mxfp4": Subject("mxfp4", a="mxfp4", faults=LONG_SUMS),
    "nvfp4": Subject("nvfp4", a="nvfp4", dtype="f16", faults=("wrong_sub_scale", "no_global_scale", *LONG_SUMS)),
    "mxfp4 inside": Subject("mxfp4", inside="mxfp4", faults=("truncated_codes", "scale_rounded_up", *LONG_SUMS)),
    "nvfp4 inside": Subject(
        "nvfp4", inside="nvfp4(global_scale=0.03)", faults=("truncated_codes", "wrong_sub_scale", *LONG_SUMS)
    ),
    "fp8": Subject(FP8_TILES, a=FP8_ROWS, faults=("first_tile_only", *LONG_SUMS)),
    "fp8 inside": Subject(FP8_TILES, inside=FP8_ROWS, faults=("truncated_codes", "half_accumulator")),
}
