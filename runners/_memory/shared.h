#ifndef VALUE
#define VALUE(type) type
#endif
#ifndef LINGER
#define LINGER
#endif

KERNEL fill_shared(VALUE(unsigned) word, VALUE(unsigned) count SHARED_PARAMETER) {
    SHARED
    for (unsigned at = THREAD; at < count; at += THREADS) shared[at] = word << 16 | word;
    LINGER
}

// Reads what the last launch left, as a kernel with the fault would.
KERNEL peek_shared(GLOBAL unsigned* seen SHARED_PARAMETER) {
    SHARED
    seen[GROUP] = shared[0];
}
