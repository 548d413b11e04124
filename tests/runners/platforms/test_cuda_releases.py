"""CUDA 12 and 13 side by side: whose headers NVRTC gets, and who is blamed for a driver that is too old."""

import pytest
from cuda.bindings import driver

from kernelgate.runners import _extras
from kernelgate.runners._compilers.nvrtc import headers_for
from kernelgate.runners._drivers.cuda import modules, releases
from kernelgate.runners._errors import KernelFaultError, UnavailableError

from support.paths import TESTS

CUBIN_OF_13 = (TESTS / "images" / "sm_80.cubin").read_bytes()


@pytest.fixture
def install(project):
    def install(top, version, runtime="include", cccl="include/cccl", compiler="include"):
        project.write(f"{top}/{runtime}/cuda_runtime_api.h", f"#define CUDART_VERSION  {version}\n")
        project.write(f"{top}/{cccl}/cuda/std/version", "")
        project.write(f"{top}/{compiler}/crt/host_defines.h", "")
        return project.path / top

    return install


def test_nvrtc_gets_the_headers_of_its_own_release(install):
    parts = [f"cuda_{name}/include" for name in ("runtime", "cccl", "nvcc")]
    tops = [install("nvidia/cu13", 13020), install("toolkit", 12090), install("nvidia", 12080, *parts)]
    assert headers_for((12, 8), tops) == [str(tops[2] / part) for part in parts]
    assert headers_for((13, 2), tops[::-1]) == [f"{tops[0]}/include", f"{tops[0]}/include/cccl"]
    assert headers_for((12, 4), tops)[0] == f"{tops[1]}/include"
    with pytest.raises(UnavailableError, match=r"the CUDA 12\.8 runtime, whose headers NVRTC needs, is not installed"):
        headers_for((12, 8), tops[:1])


@pytest.mark.parametrize(
    ("installed", "compiler", "words"),
    [((12, 2), (12, 8), r"CUDA 12\.2, too old for kernelgate"), ((12, 8), (13, 0), r"too old for NVRTC 13\.0.*cuda12")],
)
def test_a_driver_that_is_too_old_is_named(monkeypatch, installed, compiler, words):
    monkeypatch.setattr(releases, "of_driver", lambda: installed)
    with pytest.raises(UnavailableError, match=words):
        releases.require_driver(compiler)
    monkeypatch.setattr(releases, "of_driver", lambda: (compiler[0], 4))
    releases.require_driver(compiler)


@pytest.mark.parametrize(
    ("installed", "image", "status", "error"),
    [
        ((12, 8), CUBIN_OF_13, "INVALID_IMAGE", UnavailableError),
        ((13, 0), CUBIN_OF_13, "INVALID_IMAGE", KernelFaultError),
        ((12, 8), b".version 9.0\n.target sm_80\n", "INVALID_PTX", UnavailableError),
        ((12, 8), b".version 8.8\n.target sm_80\n", "UNSUPPORTED_PTX_VERSION", UnavailableError),
        ((12, 8), b".version 8.7\n.target sm_80\n", "INVALID_PTX", KernelFaultError),
    ],
    ids=range(5),
)
def test_a_refused_module_is_the_kernels_fault_only_if_the_driver_is_new_enough(
    monkeypatch, installed, image, status, error
):
    monkeypatch.setattr(releases, "of_driver", lambda: installed)
    monkeypatch.setattr(
        driver, "cuModuleLoadDataEx", lambda *given: (getattr(driver.CUresult, f"CUDA_ERROR_{status}"), None)
    )
    with pytest.raises(error, match="too old" if error is UnavailableError else "cannot load"):
        modules.load_module(modules, image, "kernel")


def test_a_library_of_a_later_cuda_is_not_loaded(monkeypatch):
    monkeypatch.setattr(releases, "of_driver", lambda: (12, 8))
    with pytest.raises(UnavailableError, match=r"too old for linked\.so, which was built with CUDA 13"):
        releases.require_driver_for(TESTS / "images" / "linked.so", "linked.so")


def test_beside_cuda_12_the_advice_is_its_extra(monkeypatch):
    monkeypatch.setattr(_extras, "_needs_cuda_12", lambda: True)
    assert "[cuda12]" in str(_extras.missing_package("NVRTC", "cuda"))
