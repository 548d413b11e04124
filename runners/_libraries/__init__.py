"""Built shared libraries: what they export and depend on, loading them, and calling their host functions.

`lib` looks for a function in the library, and then in those that it links. It takes a mangled symbol as well as a name.
A mangled name does not give the size of an enum or a struct, and gives the type of a result only for a template. DWARF
gives both. To plant a bug in a library's kernel, give the control a `launcher=` or a `setup=`.

## On the CPU

Operands and scratch are aligned to 64 bytes. An operand whose size is not a multiple of that can end right at an
unmapped page only if it starts unaligned. So each such shape is first tried unaligned, between guard zones. If the
function crashes or refuses then, it is not blamed, and gets aligned operands. A read of less than 64 bytes past the end
may then go unseen, as it does under `--kg-in-process`.

A function must have finished its work when it returns. A race between its threads shows only if it happens by itself,
which takes several cores and often `--kg-deep`.

## On CUDA

Operands and scratch are aligned to 128 bytes. Shared memory is poisoned before the launcher and not between its
launches, so only the first kernel is sure to find the poison. Gate 2's race schedules need the kernel's PTX in the
library.

Gate 5 runs the host code on zeros at every shape, so the operands must fit in memory. It checks each launch against
each target chip, with the registers of the library's own code for that chip:

- A launch that breaks a rule fails, and so does a library with no code for the chip.
- Host code that has asked for the device's limits or compute capability might launch differently on another chip. A
  broken rule then makes the check *not run* for that chip. It still fails if that is the chip of the GPU that is
  present, or if the library has no code for it at all.
- A kernel that was compiled at run time has no image in the library, so the check is not run for the chip.
- Launches by libraries such as cuBLAS, cuDNN and PyTorch are not checked, and the result says so.

## What the receipt pins

It pins the library, each library that it links, directly or not, and each that it loads with `dlopen` during a check.
The C, C++ and OpenMP runtimes and the GPU vendor's libraries are left out. `verify` needs the same files, so if git
ignores them, hand them to that job with the receipt. A library outside the repository cannot be compared, so `verify`
fails until the policy names it in `external`.

`kernelgate identity` does not compare host code, and cannot collect a declaration whose library is not committed. Leave
such files out of its `declarations`.

## Loading

Dependencies are found as the system's loader finds them, by rpath and `LD_LIBRARY_PATH`. CUDA's libraries are also
looked for where pip, conda or `CUDA_HOME` has them. A library that does not load fails with `compile-error` and the
cause.

Two libraries in one process can interfere, if they have the same name or share a C++ static variable. The second one
then gets a new worker. If `replaces=` needs both in one process, the check is not run, and says what they share.
Building with `-fno-gnu-unique` keeps their statics apart.

A rounding or flush-to-zero mode that a library sets applies only while its own launcher runs.
"""
