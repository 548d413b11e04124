// PyTorch's header, but no operator is registered. A process may hold many builds of one source, and a second
// registration of a name would end it. A launcher calls the functions themselves.
#pragma once
#include_next <torch/library.h>

#undef TORCH_LIBRARY
#undef TORCH_LIBRARY_FRAGMENT
#undef TORCH_LIBRARY_IMPL
#define TORCH_LIBRARY(space, library) static void C10_CONCATENATE(kernelgate_unused_, C10_UID)(torch::Library& library)
#define TORCH_LIBRARY_FRAGMENT(space, library) TORCH_LIBRARY(space, library)
#define TORCH_LIBRARY_IMPL(space, key, library) TORCH_LIBRARY(space, library)
