// Every source with at::Tensor leads here. A build without PyTorch's flags stops, even where the system has its
// headers, and is then made again with them.
#ifndef KERNELGATE_PYTORCH
#include "this source is built against PyTorch"
#endif
#include_next <ATen/core/TensorBase.h>
