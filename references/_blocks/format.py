"""The record of a block format. Its blocks run along an operand's last dimension."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass

from kernelgate.references._formats import Array, Format

E2M1 = Format("e2m1", "float32", -6.0, 6.0, 2, 0, has_infinity=False)
SCALE_RULES = ("floor", "ceil", "even")


@dataclass(frozen=True)
class Part:
    """One kind of number that a format stores, such as its codes or its scales."""

    #: None stands for the op's `dtype`.
    format: Format | None
    #: How many elements of a row share one number, and how many rows. None stands for all.
    columns: int | None = 1
    rows: int | None = 1
    #: For an integer, the value around which the others lie.
    centre: int | None = None


@dataclass(frozen=True)
class BlockFormat:
    """A way to store a tensor as codes and scales. An element's value is

        (codes - zeros) * scales * sub_scales * global_scale + min_sign * mins * sub_mins

    A part that the format lacks is left out, except that the centre of the codes takes the place of `zeros`.
    """

    parts: Mapping[str, Part]
    #: Takes the parts by name, and returns the kernel's buffers by the suffixes of their names, such as "_scales".
    lay_out: Callable[..., dict[str, Array]]
    _: KW_ONLY
    #: It includes the options that are not at their defaults, as in "gptq(group=32)".
    name: str = ""
    #: The length of a row must be a multiple of the first, and the number of rows a multiple of the second.
    column_step: int
    row_step: int = 1
    #: Whether each row of a buffer comes from the same row of the parts alone. If not, the operand must be a matrix.
    is_by_rows: bool = True
    min_sign: int = 1
    #: Whether the codes are the bits of E2M1 numbers.
    is_e2m1: bool = False
    #: Whether the elements of a group lie all over the row. Element i then counts as element i * `SHUFFLE_STRIDE`.
    is_shuffled: bool = False
    #: If each block also stores the sum of its values, the type of that sum.
    sums: Format | None = None
    #: If it stores exact sums of its codes instead, how many codes each sum has.
    summed_codes: int | None = None
    #: Whether kernels multiply the constant term of 32 elements by the sum that the other operand stores for them.
    takes_sums: bool = False
    #: When a kernel quantises, a block's largest magnitude counts as at least this. None if no kernel may quantise.
    least_peak: float | None = None
    #: If the scale is a power of two, how it is chosen: one of `SCALE_RULES`.
    scale_rule: str | None = None
    #: NVFP4's scale for the whole tensor, which a quantiser is given.
    given_scale: float | None = None
    #: The inverse of `lay_out`, if a kernel may write this format. It takes the buffers in order, and returns the parts
    #: and any "sums".
    read: Callable[..., dict[str, Array]] | None = None
    #: The formats to which its kernels are known to quantise their activations.
    partners: tuple[str, ...] = ()

    def type_of(self, part: str) -> Format:
        """Return the type of a part that has one of its own."""
        format = self.parts[part].format
        assert format is not None
        return format

    @property
    def code_values(self) -> Format:
        """The type of the numbers that its codes stand for."""
        return E2M1 if self.is_e2m1 else self.type_of("codes")


def integers(low: int, high: int, *, columns: int | None = 1, centre: int = 0) -> Part:
    """Return a part that holds integers from `low` to `high`, one to a byte."""
    format = Format(f"{low}..{high}", "int8" if low < 0 else "uint8", low, high)
    return Part(format, columns, centre=centre)


#: A prime, so that stepping by it visits each position of a row once.
SHUFFLE_STRIDE = 7919
