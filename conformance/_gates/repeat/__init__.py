"""Gate 2: the bytes repeat, and other memory is left alone.

## What is varied

- A launch is repeated, also on values that cancel, whose sum shows its order even through 16 bits.
- Memory holds each of four poisons, and scratch holds what another shape or other values left (A, B, A).
- PoCL always runs work-items in one order, so a second build runs them in reverse. That shows atomic sums, and some
  missing barriers. Groups are reversed too, unless the source has atomics, fences or `volatile` beside a loop that
  could wait on another group. A source that calls sub-group or work-group functions has only its groups reversed.
- Intel's CPU runtime gets the same. There, in a source that uses sub-groups, whole sub-groups change places.
- On CUDA, a second build makes warps, blocks, lanes, stores and copies late (`schedules.py`), and an unoptimised one
  checks private arrays.
- Each buffer is put right before, and right after, an unmapped page, which shows even a read that is thrown away. This
  is the default on `cpu`, on PoCL and on Intel's CPU runtime. OpenCL code that forms vector pointers keeps their
  alignment, and only Oclgrind sees a read within that padding.
- A tensor that a PyTorch launcher returned must keep its values through later calls. On CUDA, such a kernel must also
  be right on a side stream, and in a captured graph that is replayed on new inputs. One that cannot be captured at all
  passes, and its detail says so.
- In one call of a CUDA library, the inputs arrive on `stream` only after the launcher has returned, or after 2 s, so
  work on any other stream reads zeros.

A second build is compared with itself in the usual order, so it may round in another way than the first. A ready OpenCL
image has no source to build again, and runs in the device's own order. `-v` says what was reordered.

## When it is unproven

The check is unproven when a part that the device should manage did not run. Its detail gives the cause and the remedy:

- The second build of a launched OpenCL source does not compile.
- A kernel with local memory calls work-group functions on a CPU, or sub-group functions on PoCL.
- A CUDA kernel has PTX, and that cannot be rewritten, built, or told from that of another kernel of its name.
- Shared memory could not be poisoned on PoCL or CUDA, for a kernel that may use it.

Whether a race shows by itself or only in the other order can be chance, so a known `unrepeatable` covers both.

## Races that it misses on OpenCL

- A race on global memory that neither order loses, unless `--kg-deep` finds it. That includes a missing fence in a
  launch that runs another, or whose results are themselves stored by atomics.
- A race on local memory that needs other values, groups or sizes than Oclgrind gets (`oclgrind.py`), or is in a
  kernel that Oclgrind cannot run, unless the reversed order loses it.
- On Intel's CPU runtime, a race within one sub-group, and a last sub-group that is not full and reads too early.
"""
