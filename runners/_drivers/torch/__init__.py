"""PyTorch's devices.

## Returned tensors

A returned tensor must have the declared type, shape and device. Its memory is read as it is when the call ends, so a
subclass with `__torch_dispatch__` is refused. It has no guards, and only the memory that the allocator is likely to
hand out next can be poisoned. It may be a view of this call's input or scratch. An input comes back at the same address
and with the same `_version`.

## Switches

The switches are SDPA's back ends, TF32 and other precisions, determinism, the default type and device, the grad,
inference and autocast modes, the compilers' settings, and environment variables. The reference never runs under a
kernel's.

After a kernel or a file that changed a switch, the next may get a new worker, which takes a few seconds. With
`--kg-in-process` there is none, so what any file set at import holds for all. A kernel that patches a function of
`torch`, `Tensor` or `functional`, or overrides an ATen kernel, gets a new worker too.

## `torch.compile`

- Each served shape gets its own graph, as in a program that meets it first. The edge shapes share theirs, so automatic
  dynamic shapes are checked too, and with several served shapes gate 3 also runs those on the dynamic graph.
- No kernel runs another's graph. Warm up in `setup` if production does; a warm-up at import is forgotten.
- Recompile limits are lifted, and compiling does not count towards a launch's time limit. With `dynamic=False` every
  shape is compiled, which takes Inductor minutes until its cache is warm. `dims=` can allow fewer.
- A fall-back to eager code fails with `eager-fallback`: a suppressed or caught compiler error, `TORCHDYNAMO_DISABLE`,
  `TORCH_COMPILE_DISABLE`, the stances `force_eager` and `eager_on_recompile`, an active dispatch mode, or a function
  that is compiled again at every call. A graph break is no fall-back.
- On CUDA, `mode="reduce-overhead"` overwrites each call's outputs in the next, which is `output-reused`. Clone them in
  the launcher, or copy them to a named output, as their caller must.

## In the receipt

- The sources that the launcher and `setup` load or build, and the versions of the packages that they call.
- Each Triton binary that the kernel launched. Gate 5 runs the launcher on zeros, and reads each Triton launch's grid,
  threads, registers, spills and shared memory.
- Each library in the process that links against PyTorch. These belong to the run, and not to a kernel.
- The switches as the kernel left them: the usual ones always, and under `others` any that was changed.
- The device kernels that were launched at the largest served shape, or on the CPU the ops. They are absent for
  collectives, and if the launches cannot be watched.
"""
