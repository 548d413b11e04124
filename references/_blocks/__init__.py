"""Standard block formats: what each stores, what that means, and how it lies in memory.

The examples below are for an operand named `b`.

## Layouts

Blocks run along an operand's last dimension, whose size must be a multiple of a block. Any further dimensions stay in
front in every buffer.

- **ggml.** A block has 32 elements, or 256 in the `_k` formats.
- **GPTQ.** The buffers are a checkpoint's `qweight`, `qzeros`, `scales` and `g_idx`.
- **AWQ.** A word holds the columns 0, 2, 4, 6, 1, 3, 5 and 7. Here and in GPTQ, scales have the op's `dtype`, and `n`
  must fill whole words.
- **MX.** Codes are E2M1 or FP8, and scales are E8M0.
- **NVFP4.** Values are multiplied by the global scale. If your kernel divides by it, pass the inverse.

## Options

- `group=` is the number of elements that share a scale, or -1 for the whole row.
- `bits=` is 2, 4 or 8, for GPTQ.
- `symmetric=True` makes every zero point the middle code.
- `act_order=True` scatters each group over the row, as `b_g_idx` says. The order is fixed for each `k`.
- `version=1` stores each zero point minus one, and `version=2` stores it as it is.
- `swizzled=True` pads the scales with zeros to tiles of 128 rows by 4, in the order that cuBLAS and CUTLASS read.
- `codes=` names another FP8 type.
- `rows=` and `columns=` give the tile of `fp8_block` that shares a scale. Activations take `rows=1`. With more rows,
  `n` is no longer a batch dimension, so name it in `dims` if it varies.
- `column_major=True` transposes `b_scales`.

Three more options matter only if the kernel itself quantises:

- `eps=` is the least that a block's largest magnitude counts as. For torchao's NVFP4, it is `global_scale * 6 / 64`.
- `scale=` says how an MX block's power of two is chosen. `"floor"` is OCP's rule, under which the largest values may
  saturate. `"ceil"` is the smallest power under which none does. `"even"` first rounds the largest magnitude to the
  bits of a code.
- `global_scale=` is NVFP4's scale for the whole tensor. Your launcher must pass it to the kernel.

## What is tried

Codes take all their values, with two exceptions that no quantiser produces and on which correct kernels differ. These
are -128 in ggml's 8-bit formats, and a stored zero point of all ones in GPTQ's version 1. Scales get the same patterns
as any floating-point input, NaN included. They are negative only if their type has a sign.

Failures and `domain=` name the parts of an operand: `b_codes`, `b_scales`, `b_zeros`, `b_mins`, `b_sub_scales`,
`b_sub_mins` and `b_global_scale`. `domain={"b": "finite"}` covers all of its scales.

## What is right

A weight is `(code - zero) * scale + minimum`, and a kernel may regroup that as it likes.

- **Quantising.** A block's *step* is its largest magnitude divided by the largest code. Each value is divided by the
  step and rounded to the nearest code. If fp32's division could fall on either side of a tie, both codes are right. The
  scale is the step, which may or may not be rounded to its type. A block with an infinity may give NaN or either
  infinity.
- **MX and NVFP4** round the scale first, and then choose the nearest code for that scale. A tie may go either way.
  NVFP4's scale saturates. If an MX block's scale would be subnormal in fp32, each result may be anything from 0 to
  twice its value.
- **Q8_1** stores the sum of each block of activations in f16. A kernel may multiply that sum by the constant term of
  the weights, such as Q4_0's `-8 * scale`. Each block may therefore be off by that term times the sum's error. When
  kernelgate quantises, it sums the quantised values. A kernel may sum those or the original ones, since ggml has done
  both. A sum that overflows f16 is not judged.
- **An output** in a block format is judged by the values that its codes and its rounded scales stand for. A block whose
  scale is not finite counts as NaN. If the format stores sums, `y_sums` has the block's sum at each element.
  `rounds=["y"]` rounds to `dtype` before quantising.
- **Subnormal FP8 codes** may cause as much error as the smallest normal code, as in any matrix product.

These allowances could hide a narrow accumulator, so gates 3 and 4 also try activations that quantise exactly.
"""
