"""`kg.kernel`: check a declaration and register it with its module."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from kernelgate._declare import arguments
from kernelgate._declare.arguments import Paths
from kernelgate._declare.builds import (
    framework_builds,
    library_builds,
    read_pipelines,
    source_builds,
    with_project_flags,
)
from kernelgate._declare.consistency import check_consistency
from kernelgate._declare.faults import InjectedFault
from kernelgate._declare.kernel import Kernel, NamedCall
from kernelgate._declare.named_functions import share_names
from kernelgate._declare.options import Dim, Known, plain_name
from kernelgate._declare.site import Site
from kernelgate._declare.todo import require_filled
from kernelgate.references._errors import DeclarationError, require_known
from kernelgate.references._ops.collectives import CollectiveOp
from kernelgate.references._protocol import DeclaredReference

# The key under which `declared_at` passes its site to `kernel`. No keyword that a user types has a space.
_SITE = "declared at"


def declared_at(site: Site, op: DeclaredReference, **arguments: Any) -> Callable[[Callable[..., Any]], Kernel]:
    """Call `kernel` on behalf of the user's code at `site`, as `kg.check` does."""
    arguments[_SITE] = site
    return kernel(op, **arguments)


def kernel(
    op: DeclaredReference,
    *,
    source: Paths | Mapping[str, Paths] | None = None,
    library: str | os.PathLike[str] | None = None,
    options: Sequence[str] | Mapping[str, Sequence[str]] = (),
    framework: str | None = None,
    covers: Paths = (),
    backends: Sequence[str] | None = None,
    chips: Sequence[str] | None = None,
    pipelines: Mapping[str, Mapping[str, int | Mapping[str, int]]] | None = None,
    served: Sequence[Mapping[str, int]] = (),
    dims: Mapping[str, Dim] | None = None,
    inplace: Mapping[str, str] | None = None,
    overwritten: str | Sequence[str] = (),
    pack: Callable[..., Mapping[str, Any]] | None = None,
    variants: Mapping[str, Sequence[Any]] | None = None,
    setup: Callable[..., Any] | None = None,
    domain: Mapping[str, str | tuple[float, float]] | None = None,
    takes: Sequence[str] | Mapping[str, Sequence[str]] = (),
    batch_invariant: bool = False,
    replaces: Kernel | None = None,
    known: Sequence[Known] = (),
    controls: Sequence[InjectedFault] = (),
    name: str | None = None,
    **unknown: object,
) -> Callable[[Callable[..., Any]], Kernel]:
    """Declare that the decorated function, the launcher, runs a kernel that computes `op`.

    `op` is a built-in op, an op from `kg.op`, or one from `ref.from_torch`. The kernel is registered with the module
    that is being imported, so a loop or a helper can declare kernels. A mistake is reported when pytest collects it.

    **The code.** Give exactly one of the first three.

    - `source` is a path relative to the declaring file, a list of paths, or a dict of them by backend. A file's suffix
      decides its backends. A file may have 1 GiB at most.
    - `library` is a built shared library. The launcher calls its exported functions through `lib`.
    - `framework` can only be "torch". The launcher then gets tensors.
    - `options` is a list of compiler options, or a dict of such lists by backend. They come after those from a
      `compile_commands.json`.
    - `covers` lists more files for the receipt to pin.
    - `backends` lists the only backends to run on.
    - `chips` lists the chips that this kernel serves, if it does not serve all of the project's.
    - `pipelines` gives the `shared_bytes` and `max_threads` of each Metal function.

    A header is looked for in the source's own folder first. NVRTC, PoCL and NVIDIA's OpenCL also try the current
    folder, last. An `-I` folder may be relative to the declaring file, if that option is a string of its own in the
    list. An `-isystem` folder must be absolute.

    For the same files, `xpu` uses the options of `opencl` unless it has its own. It does not inherit the known findings
    or the controls of `opencl`.

    **What the kernel promises.**

    - `served` lists the production shapes. Each is a dict of all the op's dimensions, and its operands may hold 2^36
      elements at most.
    - `dims` gives a `kg.dim` for each dimension that also takes smaller sizes. Batch dimensions do so by default.
    - `domain` limits an input to "finite" values, or to a range (low, high). A range may have an infinite end, and
      never includes NaN. What a domain excludes is reported, and never counts as a pass.
    - `inplace` names the outputs that are written over inputs, as in {"y": "x"}.
    - `overwritten` names the inputs that the kernel may destroy.
    - `takes` lists the layouts that it accepts, for all operands or in a dict by operand. An "offset" operand starts
      one element past an aligned address. A "strided" one has padding after each row, so the launcher must pass on its
      `.strides`.
    - `batch_invariant` promises that a row's bits do not depend on the other rows, along the first batch dimension.
    - `replaces` is another declared kernel, whose bits this one must give. NaN payloads may differ.
    - `known` lists the `kg.known` findings that it is allowed to fail with.

    **How it is run.**

    - `variants` makes a test for each value, as in {"block": [64, 128]}. The launcher, `pack` and `setup` may take the
      value by its name.
    - `setup` is a function that runs once in each worker, for each variant and backend. It may take `device`, `image`,
      the op's parameters and variants. The launcher takes its result as `setup`.
    - `pack` is a function that converts inputs to the kernel's own layout. It may take inputs, dimensions and
      parameters, and returns a dict. Its inputs are read-only NumPy arrays, with the types of `ml_dtypes` for bf16 and
      FP8. Each array that it returns becomes a dense, guarded operand, and any other value reaches the launcher as it
      is. A case that is launched several times is packed once.
    - `controls` lists the `kg.plant` faults with which it must fail.
    - `name` replaces the function's name. Two kernels in one module cannot have the same name.

    **The launcher** takes what it needs by name: operands, dimensions, the op's parameters, variants, `scratch`,
    `device` and `setup`. To reach the code it takes either `image`, or `lib` and `stream`.

    - `image.NAME[groups, threads](...)` launches a kernel, and `image["f<half>"]` instantiates a template. CUDA also
      takes `cluster=`, `cooperative=` and `dependent=`.
    - A third size in the brackets is the bytes of dynamic shared memory. On OpenCL it sizes a last `__local` parameter,
      which then takes no argument.
    - NVRTC compiles a CUDA source for `image` if it can, and otherwise nvcc does. NVRTC refuses host functions, and has
      only small stand-ins for `stdint.h`, `limits.h`, `float.h`, `math.h` and `stddef.h`.
    - An operand has `.shape`, `.dtype`, `.strides`, `.byte_strides`, `.ptr` and `.at(nbytes)`. A dense one is aligned
      to 128 bytes, as far as the kernel can tell. An OpenCL buffer may have no `.ptr`. On an OpenCL GPU, `.at` takes
      only multiples of the device's base alignment.
    - A Python number takes the type of its parameter. A wrong number, size or kind of argument is refused before the
      launch.
    - Some binaries record only the sizes of parameters: a cubin or a fatbin for an `extern "C"` function, and a zebin
      that is built with `-exclude_ir`. There an `int` is passed as an integer, and a `float` as a float.
    - `scratch(nbytes)` returns a workspace that is guarded and filled with poison.
    - `device` has `.backend`, `.name`, `.max_threads` and `.max_shared_bytes`. For a source it also has `.chip`, which
      is None if the device does not tell, and on CUDA `.multiprocessors`.
    """
    given_site = unknown.pop(_SITE, None)
    site = given_site if isinstance(given_site, Site) else Site.of(sys._getframe(1))
    require_known("argument of kg.kernel", unknown, kernel.__kwdefaults__ or ())
    if isinstance(op, CollectiveOp):
        raise DeclarationError(f"{op.name} runs on several ranks; declare it with kg.collective")
    if not hasattr(op, "free_dims"):
        raise DeclarationError('kg.kernel takes an op with its type, such as ref.softmax(dtype="bf16")')

    def declare(launcher: Callable[..., Any]) -> Kernel:
        require_filled(launcher)
        own_name = plain_name(name or getattr(launcher, "__name__", None))
        try:
            if sum(map(bool, (source, library, framework))) != 1:
                raise DeclarationError('it needs exactly one of source=, library= and framework="torch"')
            fitted = op.at(arguments.served_sizes(op, served))
            if library:
                found = library_builds(library, options, backends, site.folders)
            elif framework:
                found = framework_builds(framework, options, backends)
            else:
                names_lib = _names_lib(fitted, getattr(launcher, "launcher", launcher), setup)
                found = source_builds(source, options, backends, site.folders, names_lib=names_lib)
                found = {each: with_project_flags(build, each, site.file.parent) for each, build in found.items()}
            # A .cl file also implies xpu. That must not stop it from replacing a kernel that is only for opencl.
            if backends is None and isinstance(replaces, Kernel) and "xpu" not in replaces.builds and "opencl" in found:
                found.pop("xpu", None)
            declared = Kernel(
                name=own_name,
                op=fitted,
                launcher=launcher.launcher if isinstance(launcher, Kernel) else launcher,
                file=site.file,
                line=site.line,
                builds=found,
                framework=framework,
                covers=arguments.covers(covers, site.folders),
                chips=arguments.chips(chips),
                pipelines=read_pipelines(pipelines, found),
                served=arguments.served(fitted, served),
                dims=arguments.dims(fitted, dims),
                inplace=arguments.mapping("inplace", inplace, fitted.outputs),
                overwritten=tuple(map(str, arguments.one_or_more(overwritten))),
                blocks=fitted.blocks,
                pack=arguments.function("pack", pack),
                variants=arguments.variants(variants),
                setup=arguments.function("setup", setup),
                domain=arguments.domain(fitted, domain),
                takes=arguments.takes(takes),
                batch_invariant=bool(batch_invariant),
                replaces=replaces,
                known=arguments.entries("known", known, Known),
                controls=arguments.entries("controls", controls, InjectedFault),
            )
            check_consistency(declared)
            share_names(declared, site.declared)
        except DeclarationError as error:
            raise DeclarationError(f"kernel {own_name}: {error}") from None
        site.register(declared)
        return declared

    return declare


def _names_lib(op: DeclaredReference, *functions: object) -> bool:
    """Tell whether a launcher or its `setup` asks for `lib`, and the op has nothing of its own by that name."""
    if "lib" in (*op.operands, *op.dims, *op.parameters):
        return False
    return any(NamedCall(each, op).has_parameter("lib") for each in functions if callable(each))
