from kernelgate.runners._compilers.objects import link_options
from kernelgate.runners._sources.sources import Source


def test_lineinfo_names_no_library(tmp_path):
    source = Source(tmp_path / "sum.cu", ("-lineinfo", "-lcublas", "-O3"), tmp_path)
    assert link_options(source) == ["-lcublas"]
