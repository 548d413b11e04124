"""Build a source's host code into a library, and run it against a stand-in for the CUDA runtime.

## Compilers

C and C++ are built by the project's compiler, or else by `$CC` or `$CXX`, or else by the system's. CUDA is built by the
first nvcc of these: `$NVCC`, the project's, the one on the `PATH`, the one in `$CUDA_HOME`, and that of the extra
`nvcc`. Without its compiler, a check is not run. The files of one backend are linked together.

## Builds

A file is compiled once for each target. Kernels share that build if they are declared in one file, with the same
sources and options. Before the first check, pytest compiles as many files at once as there are cores.

A build must hold every function that its launchers call. So we read the names in `lib.NAME` and `lib[...]` from each
launcher's source, and fill in its variants, parameters and served shapes. A name that only a call can compute, such as
`"f<{}>".format(n)`, still works. It costs another build, after which `setup` runs again. The template instances of an
`image` are different: on a GPU, NVRTC compiles each by itself.

A build is cached until the compiler, a flag or any file in the compiler's own list of dependencies changes. The receipt
pins that list, without the system's and the toolkit's headers. `kernelgate identity` does not compare host code, so it
reports a change to such a source as incomplete.
"""
