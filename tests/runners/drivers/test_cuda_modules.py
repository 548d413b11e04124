"""When the CUDA runner unloads a module. A model of the driver stands in for a GPU."""

import gc

import pytest
from cuda.bindings import driver

from kernelgate.runners._api.device import Geometry
from kernelgate.runners._drivers.cuda import device, modules
from kernelgate.runners._sources.sources import Source

SUCCESS = driver.CUresult.CUDA_SUCCESS


class Module:
    """A loaded module with one function, which takes no parameters. It is that function's handle too."""

    is_loaded = True

    def __int__(self):
        return id(self)


class Driver:
    """Keeps modules as the driver does: once one is unloaded, every call that names it or its function fails."""

    def __init__(self):
        self.modules = []

    def CUfunction(self, handle):  # noqa: N802
        return next(module for module in self.modules if int(module) == handle)

    def __getattr__(self, name):
        if not name.startswith("cu"):
            return getattr(driver, name)

        def answer(*arguments):
            module = next((each for each in arguments if isinstance(each, Module)), None)
            if module is not None and not module.is_loaded:
                return (driver.CUresult.CUDA_ERROR_INVALID_HANDLE,)
            return self._answer(name, module)

        return answer

    def _answer(self, name, module):
        if name.startswith("cuModuleLoad"):
            self.modules.append(Module())
            return SUCCESS, self.modules[-1]
        if name == "cuModuleUnload":
            module.is_loaded = False
        if name == "cuFuncGetParamInfo":
            return (driver.CUresult.CUDA_ERROR_INVALID_VALUE,)
        results = {"cuModuleEnumerateFunctions": [module], "cuModuleGetFunction": module, "cuFuncGetName": b"sum"}
        return (SUCCESS,) if name == "cuLaunchKernel" else (SUCCESS, results.get(name, 1))

    def loaded(self):
        gc.collect()
        return [module.is_loaded for module in self.modules]


@pytest.fixture
def model(monkeypatch):
    model = Driver()
    monkeypatch.setattr(device, "driver", model)
    monkeypatch.setattr(modules, "driver", model)
    return model


@pytest.fixture
def load(project):
    return lambda: device._ReadyImage(Source(project.write("sum.ptx", ""), (), project.path))


def test_a_module_is_unloaded_with_its_own_image_and_no_other(model, load):
    images = [load(), load()]
    assert model.loaded() == [True, True]
    del images[0]
    assert model.loaded() == [False, True]


def test_a_function_can_be_launched_after_its_image_is_dropped(model, load):
    function = load().function("sum")
    assert model.loaded() == [True]
    function.launch(Geometry((1, 1, 1), (1, 1, 1), 0), [])
    del function
    assert model.loaded() == [False]
