"""Find every image in a file, whatever holds it, and read the resources of an image's kernels."""

import dataclasses
import re
from collections.abc import Iterator
from pathlib import Path

from kernelgate.runners._images import archive, bundle, cubin, elf, fatbin, hsaco, spirv, zebin
from kernelgate.runners._images.elf import Elf
from kernelgate.runners._images.records import Code, UnknownFormatError, Usage
from kernelgate.runners._images.spans import Span
from kernelgate.runners._sources.files import decode_text

_FORMATS = "a cubin, fatbin, PTX, AMD code object, offload bundle or zebin, nor an ELF file or archive"
_PTX_HEAD_BYTES = 1 << 16
_PTX_TARGET = re.compile(r"^[ \t]*\.version[ \t]+\d.*?\.target\s+(sm_\d{1,4}[af]?)\b", re.MULTILINE | re.DOTALL)
_PTX_ENTRY = re.compile(rb"\.entry\s+([\w$%]+)")
_MAX_NESTING = 4
_OLD_INTEL_TYPE = 0xFF04
_ZEBIN_ADVICE = "build it with `ocloc --format zebin`"


def codes(source: Path | bytes, name: str | None = None) -> Iterator[Code]:
    """Yield the images in a file, unit by unit. `name` is what messages call it. Raises only `ImageError`."""
    span = _span_of(source, name)
    found = _in_binary(span, 0) or _in_ptx(span)
    if found is None:
        cause = f"it is not {_FORMATS}" if span.size else "it is empty"
        raise UnknownFormatError(f"{span.name}: {cause}")
    return found


def usages(code: Code) -> list[Usage]:
    """Return the resources of each kernel in an image, which must be machine code."""
    span = Span.of(code.read(), code.origin)
    if not code.is_machine_code:
        raise span.error("it is not machine code, so its resources are not known yet")
    image = Elf(span)
    if code.kind == "zebin":
        return zebin.usages(image)
    reader = cubin if code.kind == "cubin" else hsaco
    if image.machine != reader.MACHINE:
        raise span.error(f"it is corrupt: its ELF machine is {image.machine}")
    found: list[Usage] = reader.usages(image)
    return found


def kernel_symbols(code: Code) -> list[str]:
    """Return the symbol of each kernel in an image. Of the kinds of IR, only PTX can be read."""
    if code.is_machine_code:
        return [usage.name for usage in usages(code)]
    return [symbol.decode() for symbol in _PTX_ENTRY.findall(code.read())] if code.kind == "ptx" else []


def has_cuda_code(path: Path) -> bool:
    """Tell whether a host library embeds CUDA code, without reading that code. Raises only `ImageError`."""
    return any(section.name == ".nv_fatbin" for section in Elf(_span_of(path)).sections)


def ptx_modules(source: Path | bytes) -> list[str]:
    """Return all the PTX in a file, also that from which its device code was linked. Raises only `ImageError`."""
    found = list(codes(source))
    span = _span_of(source)
    if span.peek(0, len(elf.MAGIC)) == elf.MAGIC:
        image = Elf(span)
        unlinked = (image.contents(each) for each in image.sections if each.name == "__nv_relfatbin")
        found += [code for section in unlinked for code in fatbin.codes(section)]
    return list(dict.fromkeys(code.read().decode(errors="replace") for code in found if code.kind == "ptx"))


def _span_of(source: Path | bytes, name: str | None = None) -> Span:
    return Span.open(source, name or str(source)) if isinstance(source, Path) else Span.of(source, name or "the image")


def _in_binary(span: Span, depth: int) -> Iterator[Code] | None:
    """Return the images in a span, or None if it starts with no known magic number."""
    head = span.peek(0, len(bundle.MAGIC))
    if head.startswith(elf.MAGIC):
        return _in_elf(Elf(span))
    if head.startswith(fatbin.MAGIC):
        return fatbin.codes(span)
    if head.startswith((bundle.MAGIC, bundle.COMPRESSED_MAGIC)):
        return bundle.codes(span)
    if head.startswith(archive.MAGIC):
        return _in_archive(span, depth)
    if head.startswith(archive.THIN_MAGIC):
        raise span.error("it is a thin archive, which holds no code; name its members")
    if head.startswith(spirv.MAGIC):
        return iter([Code("xpu", "spirv", "ir", span.name, span.read)])
    return None


def _in_ptx(span: Span) -> Iterator[Code] | None:
    """Return a PTX file as one image, in UTF-8, or None if the span is not PTX."""
    head = decode_text(span.peek(0, _PTX_HEAD_BYTES))
    target = _PTX_TARGET.search(head) if ".target" in head else None
    if target is None:
        return None
    return iter([Code("cuda", target[1], "ptx", span.name, lambda: decode_text(span.read()).encode())])


def _in_elf(image: Elf) -> Iterator[Code]:
    """Yield the ELF file itself if it is a GPU image, or else the images that a host file embeds."""
    span = image.span
    # Reading the table also shows whether the file is complete.
    names = {section.name for section in image.sections}
    _require_alone(image)
    if image.machine == cubin.MACHINE:
        yield Code("cuda", cubin.chip(image), "cubin", span.name, span.read)
    elif image.machine == hsaco.MACHINE:
        yield Code("hip", hsaco.chip(image), "hsaco", span.name, span.read)
    elif zebin.is_zebin(image):
        yield Code("xpu", zebin.chip(image), "zebin", span.name, span.read)
    elif image.type == _OLD_INTEL_TYPE:
        raise span.error(f"it is in Intel's older format; {_ZEBIN_ADVICE}")
    else:
        readers = {".nv_fatbin": fatbin.codes, ".hip_fatbin": bundle.codes}
        # A linked file also keeps the unlinked images that its own were made from, and no driver loads those.
        if image.is_relocatable or ".nv_fatbin" not in names:
            readers["__nv_relfatbin"] = fatbin.codes
        sections = [section for section in image.sections if section.name in readers]
        for section in sections:
            if not section.is_stored:
                raise span.error(f"its {section.name} is left out, as in a file of debugging symbols")
        image.require_apart(sections)
        for index, section in enumerate(sections):
            name = f"{span.name}: section {index + 1}" if index else span.name
            yield from readers[section.name](dataclasses.replace(image.contents(section), name=name))


def _require_alone(image: Elf) -> None:
    """Raise if an image is followed by other data, or a host file by another image.

    `cat` can join fatbins and bundles, but not ELF files. A host file may carry other data, such as a signature.
    """
    span = image.span
    after = span.after_padding(image.end)
    if after >= span.size:
        return
    is_image = image.machine in (cubin.MACHINE, hsaco.MACHINE) or zebin.is_zebin(image)
    if is_image or _in_binary(span.part(after, span.size - after, "the rest"), 0):
        raise span.error(f"it goes on at byte {after}, past its ELF file's end; give each image a file of its own")


def _in_archive(span: Span, depth: int) -> Iterator[Code]:
    if depth == _MAX_NESTING:
        raise span.error(f"its archives nest more than {_MAX_NESTING} deep")
    for name, member in archive.members(span):
        found = _in_binary(member, depth + 1)
        # ocloc names each member by its pointer width and its chip.
        if found is None and name.startswith(("64.", "32.")):
            raise member.error(f"it is not a zebin; {_ZEBIN_ADVICE}")
        if found is None and name.endswith(".o") and member.peek(0, 2) != b"BC":
            raise member.error("it is corrupt: it is not an object file")
        for code in found or ():
            # ocloc's members are one program for several chips.
            yield dataclasses.replace(code, unit=span.name) if code.backend == "xpu" else code
