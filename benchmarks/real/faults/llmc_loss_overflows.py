"""llm.c's classifier takes the logarithm of a probability that may have underflowed, so the loss is infinite."""

import torch
from plain_cuda import llmc

logits, loss = torch.zeros(8192, dtype=torch.bfloat16, device="cuda"), torch.zeros(1, device="cuda")
logits[1], target = 100, torch.zeros(1, dtype=torch.int32, device="cuda")
call = "fused_classifier<floatX, false>(p[0], p[1], 1, p[2], 1, 1, 8192, 8192, {}, 0)"
llmc("fused_classifier.cuh", call)(logits, loss, target)
print("the loss is", loss.item(), "in place of 100")
assert loss.isinf()
