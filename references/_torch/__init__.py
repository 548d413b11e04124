"""A PyTorch function as a reference. It is traced to ATen ops at each shape, and then evaluated as a formula is.

A reference may use views and in-place ops, Python loops, convolutions, pools, the norms, attention, gathers and
scatters, sorts, scans, losses and bit operations.

## How a kernel may differ from it

- **Roundings to 16 bits are optional.** Eager PyTorch rounds after each op, and a kernel may take or skip each of those
  roundings. A reference that computes in `float()` is therefore stricter. A cast to FP8 or to an integer is required.
- **Softmax, log-sum-exp and the norms** may be computed online or by Welford's method.
- **Attention** is any softmax that feeds a matrix product. Its probabilities and their gradient may be rounded to the
  op's 16-bit type.
- **A loss's gradient may be scaled late.** A kernel may store the gradient for an incoming gradient of 1, and multiply
  it by the real one afterwards.
- **Zeros that the function itself makes** may be multiplied or skipped. These include padding, a mask and a scan's
  first state. So an ignored row's gradient may be 0 even if its logits hold NaN.
- **A loop that carries a state**, as in `h = a * h + x`, is a scan. Its chunked and parallel forms pass, and `matmul=`
  covers their matrix products. A form that adds up logarithms needs a `domain=` for the decays. If it takes the decays'
  gradient as a difference of such sums, it is not backward stable, and fails.

`double()` changes nothing, because the error bounds are always fp32's. Integers wrap around only in 8-bit types and in
shifts.

## What is not judged

- the order of ties in `topk` or in an unstable `sort`, and the indexes of `cummax`;
- the result of an index that is out of range;
- the running statistics that a batch norm updates.

If an index repeats in a scatter, any of its values may win.

## What weakens a check

Gate 4 simulates narrow sums only where the terms are exact. They are not exact behind an optional rounding, so there
the check's resolution decides whether it is proven. Nor are they exact under `matmul=`, if a kernel could scale an
operand before rounding it. A 16-bit sum of a few terms may then pass.

Intervals grow with each layer of a deep model. For an output behind a chain of matrix products, gate 3 therefore also
sends dense data through sparse matrices. It counts only the outputs that other data would clearly change. If those
cannot show half of the output's bits, the check is unproven, and names the product at which the bits are lost.
"""
