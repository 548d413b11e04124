"""Readers of compiled images. Nothing here imports a driver.

## Formats

- NVIDIA's cubins and fatbins: plain, zstd or LZ4.
- AMD's code objects from version 3 on, and offload bundles: plain, zstd or zlib.
- Intel's zebins, with old and new `.ze_info` keys.

These may lie in libraries, objects, programs, `ar` archives and ocloc's archives. In a host file only the sections
`.nv_fatbin`, `__nv_relfatbin` and `.hip_fatbin` are searched, so an image that a program keeps as ordinary data is not
found. Metal libraries are not read, and a file that joins several ELF images is refused. PTX, SPIR-V and link-time IR
are recognised, but have no resources until they are compiled for a chip.

## What a chip loads

A file may hold many fatbins or bundles, and each of them needs code for the chip. A cubin also loads on later chips of
its generation, as sm_80's does on sm_89, unless its target ends in `a` or the chip is a Tegra. On AMD and Intel, a chip
loads its own target and those in its `also_runs`.

## Limits

A file may have any size, since it is read a part at a time. These limits guard against a corrupt one:

- Unpacked, an image or a bundle may have 512 MiB, an image's metadata 128 MiB, and an ELF table of sections or symbols
  64 MiB.
- `.ze_info` may nest 32 deep, and archives 4 deep.
- A C++ name may be 64 times as long as its symbol, and take 0.1 CPU seconds to demangle. Past that the symbol is shown.

Most formats have no checksum, so a changed byte that leaves a well-formed image goes unnoticed.

The tests compare the readers with `cuobjdump`, ptxas, NVRTC, `llvm-readelf` and ocloc, and fuzz them. The tests' ocloc
builds no `bmg-g31` code and writes only the old keys, so that chip and the new keys are tested on edited zebins.
"""
