"""NVRTC compiles with no GPU."""

from pathlib import Path

import pytest

from passport.kernels import cuda
from passport.kernels.cuda.backend import CudaBackend
from passport.kernels.cuda.program import C_TYPES, Program

nvrtc = pytest.importorskip("cuda.bindings.nvrtc", reason="NVRTC exists for Linux only")
CudaBackend()


def compile_source(source, options):
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"source.cu", 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
    log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
    nvrtc.nvrtcGetProgramLog(program, log)
    return status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log.decode()


@pytest.mark.parametrize("dtype", C_TYPES)
@pytest.mark.parametrize("program", Program.ALL, ids=lambda program: program.file)
def test_compiles(program, dtype):
    for arch in ("sm_75", "sm_90"):
        compiled, log = compile_source(program.source, [*program.options(dtype), f"-arch={arch}"])
        assert compiled, log


def test_every_source_belongs_to_a_program():
    assert {p.file for p in Program.ALL} == {path.name for path in Path(cuda.__file__).parent.glob("*.cu")}


def test_a_broken_source_would_be_noticed():
    assert not compile_source("__global__ void k() { nothing(); }", [])[0]
