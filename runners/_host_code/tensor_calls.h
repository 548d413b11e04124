// Follows a source that includes PyTorch, so that Python can call its functions that take or return tensors.
// Each name with a dollar sign gets a prefix, since this text meets all of the source's macros.
#if !defined(KERNELGATE_PYTORCH) || defined(__CUDA_ARCH__)
#define KERNELGATE_TENSOR_CALL(caller, pointer)
#elif defined(TORCH_STABLE_ONLY) || defined(TORCH_TARGET_VERSION)
// The stable API has no at::Tensor.
#define KERNELGATE_TENSOR_CALL(caller, pointer) __attribute__((__visibility__("default"), __used__)) void* caller = nullptr;
#else
#include <ATen/ops/from_blob.h>
#include <torch/csrc/utils/pybind.h>

namespace kernelgate_tensors {

template <class $T> struct $has_tensor : std::is_same<$T, at::Tensor> {};
template <template <class...> class $Holder, class... $T>
struct $has_tensor<$Holder<$T...>> : std::disjunction<$has_tensor<$T>...> {};

// The type in which pybind11 takes an argument from Python.
template <class $T> struct $carrier { using $type = $T; };
template <class $T> struct $carrier<$T*> { using $type = uintptr_t; };
template <> struct $carrier<const char*> { using $type = const char*; };
template <> struct $carrier<at::TensorList> { using $type = std::vector<at::Tensor>; };
template <class $T> using $carried = typename $carrier<std::decay_t<$T>>::$type;

template <class $T, class $Caster> decltype(auto) $taken($Caster& $caster) {
    if constexpr (std::is_same_v<$carried<$T>, std::decay_t<$T>>) {
        return pybind11::detail::cast_op<$T>(std::move($caster));
    } else {
        return ($T)(std::decay_t<$T>)pybind11::detail::cast_op<$carried<$T>&>($caster);
    }
}

// Returns (None, the result). If the arguments do not fit, it returns (the index of one, the parameters' types).
template <class $R, class... $A, size_t... $I>
pybind11::tuple $invoke($R (*$function)($A...), pybind11::tuple $given, bool $converts, std::index_sequence<$I...>) {
    pybind11::detail::loader_life_support $temporaries;
    std::tuple<pybind11::detail::make_caster<$carried<$A>>...> $casters;
    size_t $index = 0;
    const bool $fits = $given.size() == sizeof...($A) &&
                       ((std::get<$I>($casters).load($given[$I], $converts) && ++$index) && ...);
    if (!$fits) {
        const std::vector<std::string> $types = {pybind11::type_id<$A>()...};
        return pybind11::make_tuple($index, $types);
    }
    const auto $run = [&]() -> $R {
        // A thread of Python's may be what the function is waiting for.
        std::optional<pybind11::gil_scoped_release> $released;
        if (!(pybind11::detail::is_pyobject<$A>::value || ... || pybind11::detail::is_pyobject<$R>::value)) {
            $released.emplace();
        }
        return $function($taken<$A>(std::get<$I>($casters))...);
    };
    if constexpr (std::is_void_v<$R>) {
        $run();
        return pybind11::make_tuple(pybind11::none(), pybind11::none());
    } else {
        return pybind11::make_tuple(pybind11::none(), $run());
    }
}

template <class $R, class... $A> PyObject* $call(void* $function, PyObject* $given, int $converts) {
    try {
        const auto $arguments = pybind11::reinterpret_borrow<pybind11::tuple>($given);
        return $invoke(($R(*)($A...))$function, $arguments, $converts, std::index_sequence_for<$A...>()).release().ptr();
    } catch (pybind11::error_already_set& $error) {
        $error.restore();
    } catch (const c10::OutOfMemoryError& $error) {
        PyErr_SetString(PyExc_MemoryError, $error.what_without_backtrace());
    } catch (const c10::Error& $error) {
        PyErr_SetString(PyExc_RuntimeError, $error.what_without_backtrace());
    } catch (const std::exception& $error) {
        PyErr_SetString(PyExc_RuntimeError, $error.what());
    }
    return nullptr;
}

using $Caller = PyObject* (*)(void*, PyObject*, int);

template <class $R, class... $A> $Caller $caller_of($R (*)($A...)) {
    if constexpr (($has_tensor<std::decay_t<$R>>::value || ... || $has_tensor<std::decay_t<$A>>::value)) {
        return &$call<$R, $A...>;
    } else {
        return nullptr;
    }
}
inline $Caller $caller_of(...) { return nullptr; }

// The device is told, so nothing asks CUDA about the address, which may be only a stand-in.
inline at::Tensor $view(uintptr_t $address, at::IntArrayRef $sizes, at::IntArrayRef $strides, at::ScalarType $dtype,
                        at::Device $device) {
    const auto $options = at::TensorOptions().dtype($dtype).device($device);
    return at::for_blob((void*)$address, $sizes).strides($strides).options($options).target_device($device).make_tensor();
}

}  // namespace kernelgate_tensors

#define KERNELGATE_TENSOR_CALL(caller, pointer) \
    __attribute__((__visibility__("default"), __used__)) auto caller = kernelgate_tensors::$caller_of(pointer);

extern "C" __attribute__((__visibility__("default"), __weak__)) PyObject* kernelgate_tensor_view(PyObject* $given) {
    using namespace kernelgate_tensors;
    return $caller_of(&$view)((void*)&$view, $given, true);
}
#endif
