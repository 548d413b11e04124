// What rewritten PTX calls. It is compiled to PTX, and its functions are copied into each kernel that needs them.
// A site is one place in the kernel where that happens. schedules.py lays out Schedule, and gives Table's size.
#define CALLED extern "C" __device__ __noinline__
#define INLINE static __device__ __forceinline__
typedef unsigned long long u64;

enum Kind { USUAL, LATE_WARPS, LATE_GROUPS, LATE_LANES, LATE_STORES, LATE_COPIES, LATE_RESULTS };

// Four bytes that other groups need not see yet. `writer` is its group's counter plus one, and `fences` that count.
struct Word {
    u64 first_read_at;
    unsigned writer, fences, is_ready, is_visible;
};

// Sixteen bytes of global memory, in a cache line of their own, since any kind of load may read `old`.
struct alignas(128) Line {
    unsigned old[4];
    u64 key;
    Word words[4];
};

// A bulk copy between shared memory and an address, or a tensor map of so many dimensions. `at` has the size, or the
// coordinates.
struct Bulk {
    u64 global;
    unsigned shared, dimensions, batch;
    int at[5];
};

// A bulk load that has not started. Its key is FREE, BUSY, or a hash of its group above its barrier's address.
struct Load {
    u64 key;
    Bulk copy;
};

constexpr unsigned LINES = 1 << 15, COUNTERS = 1 << 12, LOAD_ROWS = 128, LOADS_A_ROW = 16;

// It is zero at the start of each call of the launcher.
struct Table {
    // The site of a failed check plus one, two numbers that describe it, and the kernel.
    uint4 violation;
    unsigned fences[COUNTERS], calls[COUNTERS];
    Load loads[LOAD_ROWS][LOADS_A_ROW];
    Line lines[LINES];
};
static_assert(sizeof(Table) <= 4232 << 10, "TABLE_BYTES");

// An operand lies from `start` to `end`, within guard zones from `lowest` to `highest`.
struct Operand {
    u64 lowest, start, end, highest;
};

struct Schedule {
    Table* table;
    unsigned kernel, kind, is_reversed, first_site, site_count, overtaken;
    // In the order of their addresses.
    const Operand* operands;
    unsigned operand_count;
};
extern "C" { __constant__ Schedule kernelgate_schedule; }
#define S kernelgate_schedule

INLINE bool is_chosen(unsigned site) { return site - S.first_site < S.site_count; }
INLINE u64 group() { return blockIdx.x + gridDim.x * (blockIdx.y + (u64)gridDim.y * blockIdx.z); }
INLINE u64 groups_behind() { return (u64)gridDim.x * gridDim.y * gridDim.z - 1 - group(); }
INLINE unsigned thread() { return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z); }
INLINE u64 mixed(u64 value) {
    u64 launch;
    asm("mov.u64 %0, %%gridid;" : "=l"(launch));
    return (value + launch * 0xd1342543de82ef95) * 0x9e3779b97f4a7c15;
}

// ---- Pauses ----
// A thread's turn is 0 if it never pauses. Otherwise it has its rank in the low byte, its pauses so far above that,
// and the sign bit if it pauses as a lane. Each pause is shorter than the last: all of them take under 12M cycles.

constexpr unsigned CYCLES_A_RANK = 8192, MOST_PAUSES = 1024, SAMPLED_GROUPS = 32;
constexpr int AS_LANE = 1 << 31;

INLINE bool is_sampled() { return group() < SAMPLED_GROUPS || groups_behind() < SAMPLED_GROUPS; }

INLINE volatile unsigned& calls_of_warp() {
    return S.table->calls[((mixed(group()) >> 32) + thread() / 32) % COUNTERS];
}

INLINE void spin(unsigned cycles) {
    for (const unsigned start = clock(); (unsigned)clock() - start < cycles;) {}
}

// Ranks are indices with their bits reversed: any two differ, and neighbours by the most.
INLINE unsigned rank_of(unsigned index) { return S.is_reversed ? __brev(index) >> 27 : 31 - (__brev(index) >> 27); }

CALLED int kernelgate_turn() {
    if (S.kind == LATE_GROUPS) {
        const u64 index = S.is_reversed ? groups_behind() : group();
        return index == 0 ? 127 : index < 64 ? 63 - (__brev(index) >> 26) : 0;
    }
    if (S.kind == LATE_LANES) return is_sampled() ? rank_of(thread() % 32) | AS_LANE : 0;
    return (S.kind == LATE_WARPS || S.kind == LATE_RESULTS) && is_sampled() ? rank_of(thread() / 32) : 0;
}

// A function that is not inlined cannot see its caller's pauses, so it counts its calls.
CALLED int kernelgate_turn_in_function() {
    const int turn = kernelgate_turn();
    if (!turn) return 0;
    const unsigned pauses = 8 * calls_of_warp();
    if (pauses >= MOST_PAUSES) return 0;
    calls_of_warp() = pauses / 8 + 1;
    return turn + (pauses << 8);
}

INLINE unsigned pauses_of(int turn) { return (turn & ~AS_LANE) >> 8; }
INLINE unsigned cycles_of(int turn) { return (turn & 255) * CYCLES_A_RANK * 8 / (8 + pauses_of(turn)); }
INLINE int after(int turn, unsigned pauses) { return pauses_of(turn) + pauses < MOST_PAUSES ? turn + (pauses << 8) : 0; }

CALLED int kernelgate_pause(int turn, unsigned site) {
    if (is_chosen(site) || S.kind == LATE_RESULTS) spin(cycles_of(turn));
    return after(turn, S.kind == LATE_GROUPS ? 8 : 1);
}

// The warp that left the barrier first stores its result last. Returns the count of such pauses so far.
CALLED unsigned kernelgate_pause_for_result(unsigned pauses, unsigned site) {
    if (pauses >= 4 || !is_chosen(site) || !is_sampled()) return pauses;
    spin(2 * (31 - rank_of(thread() / 32)) * CYCLES_A_RANK);
    return pauses + 1;
}

// Lanes pause in the kernel's own code, which shortens this first pause by itself.
CALLED int kernelgate_cycles_of_lane(int turn) { return turn < 0 ? cycles_of(turn) / 2 : 0; }

// Gives the next launch the time to start, and to overtake this one.
CALLED int kernelgate_pause_for_dependents(int has_paused, unsigned site) {
    if (has_paused || !S.overtaken || !is_chosen(site) || !is_sampled()) return has_paused;
    spin(1 << 22);
    return 1;
}

// ---- Loads outside the operands ----

// A load within a cache line that also holds data cannot fault, so the tail of a vector may go that far.
constexpr u64 CACHE_LINE = 128;

CALLED unsigned kernelgate_checks_loads() { return S.operand_count && is_sampled(); }

CALLED void kernelgate_check_load(u64 address, unsigned site) {
    unsigned number = 0;
#pragma unroll 1
    for (unsigned left = S.operand_count; left > 1; left -= left / 2)
        if (address >= S.operands[number + left / 2].lowest) number += left / 2;
    const Operand& operand = S.operands[number];
    if (address < operand.lowest || address >= operand.highest) return;
    const u64 line = address / CACHE_LINE * CACHE_LINE;
    if (line + CACHE_LINE <= operand.start) S.table->violation = make_uint4(site + 1, address - operand.start, number, S.kernel);
    if (line >= operand.end) S.table->violation = make_uint4(site + 1, address - operand.end, number, S.kernel);
}

// ---- Unoptimised builds ----

CALLED void kernelgate_copy_bytes(volatile char* to, const volatile char* from, unsigned count) {
#pragma unroll 1
    while (count--) *to++ = *from++;
}

// ---- Stores that arrive late ----
// Until some thread of a group runs a fence or a release, other groups may read what its stores replaced. They do,
// for a moment from their first look, so a flag arrives before its data and a loop that waits for it still ends.

constexpr u64 NANOSECONDS_UNSEEN = 20000;

INLINE unsigned group_counter() { return (mixed(group()) >> 32) % COUNTERS; }
INLINE u64 key_of_line(u64 address) { return mixed(address / 16) | 1; }
INLINE Line* line_of(u64 key) { return S.table->lines + (key >> 40) % LINES; }
INLINE unsigned end_word(u64 address, unsigned nbytes) { return min(4u, ((unsigned)address % 16 + nbytes + 3) / 4); }
INLINE unsigned fences_of(unsigned counter) { return ((volatile unsigned*)S.table->fences)[counter]; }

// Groups go on at different times, or what they do behind the flag would look as if it came before.
CALLED void kernelgate_pause_by_group() {
    if (is_sampled()) spin((mixed(group()) >> 60) * CYCLES_A_RANK);
}

INLINE bool takes_a_pause() {
    if (!is_sampled() || calls_of_warp() >= 8) return false;
    calls_of_warp() = calls_of_warp() + 1;
    return true;
}

CALLED unsigned kernelgate_holds_atomic(unsigned site) { return is_chosen(site) && takes_a_pause(); }

CALLED void kernelgate_before_fence(unsigned may_pause) {
    if (may_pause) kernelgate_pause_by_group();
    atomicAdd(S.table->fences + group_counter(), 1);
    __threadfence();
}

// Only the first group to write a word in a launch is ever late, and again after each of its fences.
// A site of ~0 is an atomic, which never is.
INLINE bool keep_old(u64 address, unsigned nbytes, unsigned site) {
    if (!__isGlobal((void*)address)) return false;
    const u64 key = key_of_line(address);
    volatile Line* const line = line_of(key);
    u64 found = line->key;
    if (!found) found = atomicCAS((u64*)&line->key, 0, key);
    if (found && found != key) return false;
    const unsigned own = group_counter() + 1;
    bool is_late = false;
#pragma unroll 1
    for (unsigned index = address % 16 / 4; index < end_word(address, nbytes); index++) {
        volatile Word& word = line->words[index];
        if (word.is_visible) continue;
        const unsigned writer = atomicCAS((unsigned*)&word.writer, 0, own);
        if (site == ~0u || !is_chosen(site) || (writer && writer != own)) {
            word.is_visible = 1;
        } else if (const unsigned fences = fences_of(own - 1);
                   !writer || (nbytes >= 4 && word.is_ready && word.fences != fences)) {
            if (writer) __threadfence();
            line->old[index] = ((volatile unsigned*)(address & ~15ull))[index];
            word.first_read_at = 0;
            if (writer) __threadfence();
            word.fences = fences;
            __threadfence();
            word.is_ready = is_late = true;
        }
    }
    __threadfence();
    return is_late;
}

CALLED void kernelgate_before_store(u64 address, unsigned nbytes, unsigned site) {
    // The first warp is mostly the one that signals, and must not get there first. A pause after a barrier cannot show
    // that, since the next group's barriers hold it back as long. A fence during the pause does not cover this store.
#pragma unroll 1
    for (int turn = 0; keep_old(address, nbytes, site) && turn == 0 && thread() >= 32 && takes_a_pause(); turn++)
        spin(32 * CYCLES_A_RANK);
}

// Returns where to load from instead, or 0. A strong load is never torn, nor older than one before it.
CALLED u64 kernelgate_after_load(u64 address, unsigned nbytes, unsigned is_strong) {
    if (!__isGlobal((void*)address)) return 0;
    if (is_strong) __threadfence();
    const u64 key = key_of_line(address);
    volatile Line* const line = line_of(key);
    if (line->key != key) return 0;
    const unsigned first = address % 16 / 4, end = end_word(address, nbytes);
    unsigned written = 0, own = 0, late = 0;
#pragma unroll 1
    for (unsigned index = first; index < end; index++) {
        volatile Word& word = line->words[index];
        const unsigned writer = word.writer;
        written += writer != 0, own += writer == group_counter() + 1;
        if (!writer || !word.is_ready) continue;
        __threadfence();
        late |= (writer != group_counter() + 1 && !word.is_visible && fences_of(writer - 1) == word.fences) << index;
    }
    if (written == own) return 0;
    if (!is_strong && !late) return 0;
    if (__popc(late) < (nbytes + 3) / 4) {
#pragma unroll 1
        for (unsigned index = first; index < end; index++) {
            if (is_strong) line->words[index].is_visible = 1;
            else if (!(late >> index & 1)) line->old[index] = ((volatile unsigned*)(address & ~15ull))[index];
        }
        __threadfence();
        if (is_strong || nbytes > 16) return 0;
    }
    // This multiprocessor may have cached what `old` was before the writer's last fence.
    __threadfence();
    u64 now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    const u64 since = atomicCAS((u64*)&line->words[first].first_read_at, 0, now);
    return since && now > since + NANOSECONDS_UNSEEN ? 0 : (u64)line->old + address % 16;
}

// ---- Copies that land late ----
// A thread keeps the copies that only it can wait for in a ring, and issues each at the wait that needs it.

struct Small {
    u64 global;
    unsigned shared;
    unsigned short batch;
    unsigned char nbytes, global_bytes;
};

INLINE void issue(const Small copy) {
#define COPY(cache, size) \
    asm volatile("cp.async." cache ".shared.global [%0], [%1], " size ", %2;" \
                 ::"r"(copy.shared), "l"(copy.global), "r"((unsigned)copy.global_bytes) : "memory")
    if (copy.nbytes == 16) COPY("cg", "16");
    else if (copy.nbytes == 8) COPY("ca", "8");
    else COPY("ca", "4");
}

#define BULK(text) \
    asm volatile("fence.proxy.async; cp.async.bulk." text ";" ::"r"(copy.shared), "l"(copy.global), "r"(barrier), \
                 "r"(copy.at[0]), "r"(copy.at[1]), "r"(copy.at[2]), "r"(copy.at[3]), "r"(copy.at[4]) : "memory")
#define TENSORS(FORM) \
    if (copy.dimensions == 1) BULK(FORM("1", "%3")); \
    if (copy.dimensions == 2) BULK(FORM("2", "%3, %4")); \
    if (copy.dimensions == 3) BULK(FORM("3", "%3, %4, %5")); \
    if (copy.dimensions == 4) BULK(FORM("4", "%3, %4, %5, %6")); \
    if (copy.dimensions == 5) BULK(FORM("5", "%3, %4, %5, %6, %7"))
#define OUT(n, at) "tensor." n "d.global.shared::cta.bulk_group [%1, {" at "}], [%0]"
#define IN(n, at) "tensor." n "d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {" at "}], [%2]"

INLINE void issue(const Bulk copy) {
    const unsigned barrier = 0;
    if (copy.dimensions == 0) BULK("global.shared::cta.bulk_group [%1], [%0], %3");
    TENSORS(OUT);
}

template <class Copy, unsigned SIZE> struct Ring {
    unsigned first, end, batch, unused;
    Copy copies[SIZE];

    __device__ __forceinline__ void add(Copy copy, unsigned site) {
        copy.batch = batch;
        if (!is_chosen(site)) return issue(copy);
        if (end - first == SIZE) issue(copies[first++ % SIZE]);
        copies[end++ % SIZE] = copy;
    }

    // Issues all but the latest `pending` batches. With -1, that includes the copies that are in no batch yet.
    __device__ __forceinline__ void issue_until(int pending) {
        while (first != end && (unsigned short)(batch - copies[first % SIZE].batch) > pending) issue(copies[first++ % SIZE]);
    }
};
typedef Ring<Small, 32> SmallRing;
typedef Ring<Bulk, 8> BulkRing;
static_assert(sizeof(SmallRing) <= 528 && sizeof(BulkRing) <= 528, "_RING_BYTES");

CALLED void kernelgate_commit(SmallRing* either_ring) { either_ring->batch++; }

CALLED void kernelgate_small_copy(SmallRing* ring, unsigned site, unsigned shared, u64 global, unsigned nbytes,
                                  unsigned global_bytes) {
    ring->add({global, shared, 0, (unsigned char)nbytes, (unsigned char)global_bytes}, site);
}

CALLED void kernelgate_land_small(SmallRing* ring, int pending) {
    ring->issue_until(pending);
    asm volatile("cp.async.wait_all;" ::: "memory");
}

CALLED void kernelgate_bulk_copy(BulkRing* ring, unsigned site, unsigned shared, u64 global, unsigned dimensions,
                                 int a, int b, int c, int d, int e) {
    ring->add({global, shared, dimensions, 0, {a, b, c, d, e}}, site);
}

CALLED void kernelgate_land_bulk(BulkRing* ring, int pending) {
    ring->issue_until(pending);
    asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;" ::: "memory");
}

// Any thread of a group may wait for a bulk load, so those are kept in the table, for the first that has to wait.

constexpr u64 FREE = 0, BUSY = 1;

INLINE Load* own_loads() { return S.table->loads[(mixed(group()) >> 32) % LOAD_ROWS]; }
INLINE u64 key_of(unsigned barrier) { return mixed(group()) >> 24 << 24 | 1ull << 63 | barrier % (1 << 24); }

// Returns whether it has kept the load.
CALLED unsigned kernelgate_bulk_load(unsigned barrier, unsigned site, unsigned shared, u64 global, unsigned dimensions,
                                     int a, int b, int c, int d, int e) {
    if (!is_chosen(site) || !is_sampled()) return 0;
#pragma unroll 1
    for (Load* load = own_loads(); load < own_loads() + LOADS_A_ROW; load++) {
        if (*(volatile u64*)&load->key != FREE || atomicCAS(&load->key, FREE, BUSY) != FREE) continue;
        load->copy = {global, shared, dimensions, barrier, {a, b, c, d, e}};
        __threadfence();
        atomicExch(&load->key, key_of(barrier));
        return 1;
    }
    return 0;
}

// With `lets_land`, the barrier is about to start another phase, which a kernel that never waited gets away with.
CALLED void kernelgate_start_loads(unsigned address, unsigned lets_land) {
    if (!is_sampled()) return;
    const u64 key = key_of(address);
    bool has_started = false;
#pragma unroll 1
    for (Load* load = own_loads(); load < own_loads() + LOADS_A_ROW; load++) {
        if (*(volatile u64*)&load->key != key || atomicCAS(&load->key, key, BUSY) != key) continue;
        __threadfence();
        const Bulk copy = load->copy;
        const unsigned barrier = copy.batch;
        if (copy.dimensions == 0) BULK("shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %3, [%2]");
        TENSORS(IN);
        __threadfence();
        atomicExch(&load->key, FREE);
        has_started = true;
    }
    if (has_started && lets_land) spin(4 * CYCLES_A_RANK);
}
