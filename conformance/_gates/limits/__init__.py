"""Gate 5: every launch fits the device and each target chip.

The launcher is called at every served and edge shape, for every variant, with an `image` that records its launches.
Launches in `setup` count too. One check covers a backend's chips, and its device if there is one.

For a target chip nothing is allocated, so a shape may be larger than the machine's memory unless the kernel has a
`pack`. OpenCL drivers do not report registers, so on such a device a launch that needs too many fails the other gates
instead.

## Compilers

nvcc and ptxas are found on the `PATH`, in `$CUDA_HOME` or in the extra `nvcc`. ROCm's `amdclang++` is found on the
`PATH` or in `$ROCM_PATH`, and a plain clang, also as `clang++-19`, and ocloc on the `PATH`. The check is not run for a
chip that its compiler does not know, such as `bmg-g31` with Debian 12's ocloc.

Without ROCm, HIP is built against small stand-ins for its headers. Registers may then differ from those of ROCm's
build, and a source that needs more, such as rocWMMA, is not run.

Each file of a kernel must hold code for each of its chips, or the check fails with `no-code`. If you build a file for
each chip, declare the kernel in a loop, with `source=f"norm.{chip}.hsaco"`, `chips=[chip]` and a `name=`.

## The report

In a receipt, a check's `figures.chips` has an entry for each chip, with these keys:

- `outcome`, `detail` and `compiler` give the chip's own result, and what built its code.
- `broken` has a message for each broken rule.
- `functions` has, for each function, the most `threads`, `registers`, `shared_bytes` and `spill_bytes` of any launch,
  the least `occupancy`, and the `nearest` limit as `rule`, `used` and `limit`.
- `row` has the chip's limits, if the project added or changed them.

## Kernels that nothing launches

These are listed in `figures.unlaunched`. A run with no target chips looks for them only if `unlaunched` is set.

A launch by any variant of any collected declaration counts, even if that test is not selected. So give pytest every
file that declares a kernel of the image. A template that is never instantiated is in no image, and is not listed.
Overloads are listed by their symbols, and each needs a launch of its own. The exception is a CUDA device with no target
chips, where one launch counts for all overloads.

## Intel GPUs

`--backend=xpu` is the OpenCL runner on an Intel GPU. From an archive it loads the zebin of the card's chip. A zebin
needs its SPIR-V, which ocloc includes by default, or `-cl-kernel-arg-info`. Gate 5 there makes two more comparisons,
which have been tested only on a simulated card:

- The card's PCI id, Xe-cores, EUs in a core and threads in an EU must match its chip's row, although a card may have
  fewer cores. Otherwise it fails with `card-mismatch`.
- Each loaded kernel's sub-group size, SLM and argument count must match its zebin, and its spills must not exceed the
  zebin's spills and stack. Otherwise it fails with `image-mismatch`.

If the card has no row, or the driver withholds a figure or a zebin, the check says so. It is then not run for a kernel
that serves an Intel chip.

## Controls

Every rule has a control, which must break that very rule, while the same kernel without the bug fits. A run includes
the controls of each backend whose chips it checks. They use `sm_90`, `gfx1030`, `pvc`, `bmg-g31` and `m1`. Others are
for tensor maps, or show that the stand-in runtime sees the launches of host code.

They are compiled from `controls/_chips/limits.*`. Where the compiler is missing they use the images in
`controls/_chips/images/`, and their detail says so; `python tests/support/control_images.py` rebuilds those. No
compiler will build some of the bugs, such as 256 registers or sub-groups of 8 on `pvc`. Those are planted in the record
that is read from the image.
"""
