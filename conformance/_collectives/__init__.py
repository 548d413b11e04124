"""The gates of `kg.collective`, run on real processes with `torch.distributed`.

- Gate 1 puts NaN and infinities on each rank, and opposite infinities on two.
- Gate 2 repeats each call with three different fills of unwritten memory, and then makes calls with changing sizes and
  values. It does both again with one rank that pauses 2 ms before each line of the user's Python. It then makes 260
  calls with a late rank, or 65,540 with `--kg-deep`, so that a counter wraps. Last, it makes ranks refuse, as below.
- Gate 3 tries exact, ordinary and cancelling values at sizes that change from call to call. It then tries -0,
  subnormals, all 16-bit patterns as far as the size allows, and what protocols use as flags, such as all ones.
- Gate 4 tries values that cancel between ranks, and values that only one rank sends. It is unproven if a narrower sum
  would get no element wrong.
- Gate 5 does not apply.

The ranks of an all-reduce may differ only in NaN payloads, and in the sign of a zero in a maximum or minimum. A sum
that starts from +0, as `torch.sum` does, loses -0 and fails with `zero-sign`; declare that as known if it does not
matter. A maximum or minimum over a NaN may give NaN, or that of the other values. gloo's can give neither: with 0, NaN
and -2 on three ranks, its minimum is 0.

If `setup` takes `refuse`, gate 2 starts new ranks up to four times, and passes `refuse=True` to one of them: the last,
and then each of the first three. Treat it as that rank's own failure to set up, such as a missing port. Before the
deadline, all ranks must then raise `kg.Refused`, or all go on over one transport that is not the declared one. That
fallback is then run through gates 1, 3 and 4, and what it gets wrong fails gate 2.

## Controls

The controls run on three ranks. There is one for each reason code that only collectives have, and one each for a
dropped NaN, a stale slot and a sum that is rounded at each hop. The slowed rank, the long run and the checks of a
fallback have none; only our tests show that they can fail.

## In a torchrun job

The ranks use the hosts and GPUs of the job's first processes, and a larger world than the job is not run. In a job, the
first process runs pytest and writes the receipt. The others run no test, and exit 0. Every host needs the same files
that the receipt pins, imported modules and `conftest.py` among them, or the check is not run. Installed packages and
built extensions are not compared: the receipt has the first host's. Messages are pickles in the job's store, so trust
it as PyTorch's own object collectives do. Controls always run on the first host, and share its GPUs if they must. This
has been tested only on one host.

Outside a job, ranks listen only on loopback. Under `-n`, a collective uses its GPUs whatever other workers do with
them.

## Limits

A fault that needs more calls than gate 2 makes is not seen. If no size of 131,072 or less is taken, no rank is slowed
and there is no long run, so gate 2 is unproven. If a rank runs out of memory, the check is not run. A row longer than
65,537 elements repeats. Failures are not shrunk or saved.
"""
