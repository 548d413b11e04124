"""A model of a GPU with a scheduler, for gate 2."""

from unittest.mock import Mock

import numpy as np

from kernelgate._gates.repeat import gate
from kernelgate._judge.check import CheckContext
from kernelgate._launch.heartbeat import Heartbeat
from kernelgate._launch.image_harness import ImageHarness
from kernelgate.runners._api.device import DeviceInfo, Function, ImageDevice, Limits, Parameter, Resources
from kernelgate.runners._api.scheduler import Original, Scheduler, SecondBuild, Violation
from kernelgate.runners._errors import KernelFaultError, UnavailableError
from kernelgate.runners._memory.host import HostBlock
from kernelgate.runners._ptx import rewriting
from kernelgate.runners._ptx.schedules import Late

PTX = """.version 8.0 .target sm_90 .address_size 64
.file 1 "sum.cu"
.shared .b32 tile[64];
.entry sum() {
    .reg .b32 %r;
    .reg .b64 %rd;
    .loc 1 11 0
    bar.sync 0;
    .loc 1 12 0
    bar.sync 0;
    .loc 1 13 0
    ld.shared.b32 %r, [tile];
    .loc 1 14 0
    griddepcontrol.launch_dependents;
    .loc 1 15 0
    st.volatile.global.b32 [%rd], %r;
    .loc 1 16 0
    ld.global.b32 %r, [%rd];
    .loc 1 17 0
    bar.warp.sync 6;
}"""


class Gpu(ImageDevice, Scheduler):
    """Its kernel stores its first input, and loses a race if the site on `line` holds back what `late` names.

    It then stores something else, or what the launch before left in a variable, if it has one.
    """

    info = DeviceInfo("cuda", "model", "a model", "", "", 1024, 1 << 16)
    limits = Limits(1024, (1024, 1024, 64), (1 << 20,) * 3, 1 << 16)

    def __init__(self, late=None, line=0, *, overruns=0, rounds_otherwise=False, has_ptx=True, builds=True):
        self.builds = builds
        self.late, self.overruns, self.rounds_otherwise, self.has_ptx = late, overruns, rounds_otherwise, has_ptx
        self.rewritten = rewriting.rewritten(PTX, "sum", "", 32)
        sites = enumerate(self.rewritten.sites)
        self.sites = [number for number, site in sites if site.lines and site.lines[0].number == line]
        self.schedules, self.operands, self.workspace = [], {}, 0

    def allocate(self, *request):
        return HostBlock(*request)

    def synchronize(self):
        pass

    def poison_shared(self, word, nbytes):
        pass

    def scheduler(self, cache):
        return self

    def load(self, source, cache):
        if isinstance(source, Original):
            if not self.has_ptx:
                raise UnavailableError("it comes with no PTX")
            if not self.builds:
                raise KernelFaultError("compile-error", "its PTX cannot be rewritten")
            return SecondBuild(source, cache, 2, self.rewritten)
        return Mock(function=lambda name: self.function(), listed_name=lambda function: "sum", alignment=128)

    def function(self, *, is_second=False):
        def launch(geometry, arguments):
            value = own = arguments[1].block.read(0, 4).view(np.float32)[0]
            if is_second and self.is_lost():
                value = self.workspace if self.rewritten.variables else value + 1
            value, self.workspace = value + 4 * (is_second and self.rounds_otherwise), own
            arguments[0].block.write(0, np.full(4, value, np.float32).view(np.uint8))

        made = Mock(Function, resources=Resources(1024, 256, 0, 32), launch=launch)
        made.parameters = [Parameter(name, "pointer", 8) for name in "yx"]
        made.name, made.original = "sum", Original("sum", "sum", 1, tuple)
        made.with_code = lambda handle: self.function(is_second=True)
        return made

    def is_lost(self):
        schedule = self.schedules[-1]
        is_chosen = schedule.only is None or any(site in schedule.only[1] for site in self.sites)
        return schedule.late is self.late and (schedule.is_reversed or self.late is Late.STORES) and is_chosen

    def start(self, kernels, schedule, overtaken, operands):
        self.schedules.append(schedule)
        self.operands[schedule.late] = operands

    def finish(self, kernels):
        return Violation(self.sites[-1], 256, self.overruns, 0) if self.overruns else None

    def with_lines(self, kernel):
        return self.rewritten


def repeat_gate(project, gpu, sizes="4, 64"):
    project.write("sum.cu", "")
    kernel = project.declare(f"""
        @kg.kernel(ref.row_max(dtype="f32"), source="sum.cu", served=[{{"rows": 4, "n": 1}}], dims={{"rows": kg.dim(step=4)}})
        def row_max(image, x, y):
            image.sum[{sizes}](y, x)
        """)
    return gate.run(CheckContext(ImageHarness(kernel, {}, gpu, Heartbeat()), 7))
