"""Explain a wrong output: how much it matters, what caused it, and the smallest case that shows it.

## Severity

A wrong value gets one of three severities. Which one depends on the inputs and on the size of the error.

- `everyday` means a gross error, a NaN or an unwritten output, on everyday values. A dropped term or a mean's wrong
  divisor counts too, however small the error, if a simulation confirms it.
- `inexact` means an error that too few bits explain, or a small one with no known cause.
- `extreme` means an error that goes away when the same shape gets everyday values.

A row holds *everyday values* if it is finite, is not nearly constant, and its largest magnitude is zero or from 2^-5 to
64. Integers count as everyday up to 2^24. An error is *gross* if it exceeds 1/32 of the output's scale. That scale is
the largest correct value in its row, or what a sum would give if no terms cancelled.

A collective's wrong value has no severity, and is listed with the everyday ones.

## Distinct findings

Gates 1, 3 and 4 go on after a failure. They report one finding for each output, reason, operand and kind of input. The
kinds are everyday, large, tiny and nearly equal values, NaN, +Inf and -Inf. In a message, "elsewhere" means that those
values are in another row of the same launch.

If an output is wrong on everyday values, its failures on the other kinds are left out. They are kept only if some
option would fix the everyday failure and not them. After six findings, the rest are only named.

A stray write or a lost device ends the check at once. If the worker dies, that is the only finding.

## The size of an error

An error is given in two units:

- *Ulps* count the steps of the output's type from the nearest right value. Past 1,000 ulps, the message gives the
  difference instead.
- *Error bounds* are multiples of what fp32 arithmetic may lose before the store. One ulp of f16 can therefore be
  thousands of them. The part of an error that the store's rounding could explain is not counted.

## Causes

A finding names a cause only if computing the op with that fault gives the kernel's outputs. It says how many outputs
were compared. These causes are tried:

- a rounding point that is taken or left out, a store that truncates, narrow operands, and flushed subnormals;
- a sum that leaves out its first term, its last term or its tail, and a mean with the wrong divisor;
- a narrow accumulator, in all of a formula's sums or only in some.

A narrow sum is simulated in many orders: as a chain, as a tree, as lanes or runs that are joined in fp32, as a matrix
unit that adds exact blocks, as Hopper's FP8 units, and as a total that is rounded once. One wrong output in ten may
differ from a simulated sum, because the kernel's other steps move a few values across a tie.

Only gate 4 gives the reasons `narrow-sum` and `narrow-operand`. A narrow sum in an order that is not simulated fails as
a `wrong-value` that is less exact than declared.

## The declaration that passes

kernelgate then looks for a declaration under which the kernel passes. It tries these options, the strictest first:

- another value of a parameter that has only a few, such as `nan="skip"`, unless the launcher takes that parameter;
- `ties`, `rounds` and `may_round`;
- `accum`, if a simulated sum of that width gives the outputs;
- `flush_subnormals`, `fast_math` and `matmul`, if everyday values fail and no fault in a sum or the store explains it;
- `output_bits`, down to 6 and with `output_floor` if needed, if nothing else passes.

Each is tried alone, in pairs, and with a `domain` that keeps all everyday values. The search takes at most ten long
runs of a gate for each kernel, and says so if it finds nothing. The receipt stores what it found as the finding's
`declaration`.

## Saved cases

The worst failing case of a check is saved under `.kernelgate/failures/`. It is first shrunk to the smallest shape and
the plainest values that still fail. A race or stale state is saved as it is, because a small case would hide it. A case
that kills the worker is not saved.

`numpy.load` reads the file. It has each input and output by name, as float64 or as 64-bit integers. `y.low` and
`y.high` bound the output `y`. The entry `kernelgate.json` holds the shape and the format's version, which is 1. The
next run ignores a file that is damaged, or whose case the declaration no longer promises.
"""
