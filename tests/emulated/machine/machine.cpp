// Runs a grid one block at a time, with a fiber for each thread.
//
// A thread runs until it must meet others, and a warp until its block's next barrier, so a barrier that is
// missing shows as a wrong result. The host reverses the order from one launch to the next.

#include "machine.h"

#include <stdio.h>
#include <string.h>
#include <ucontext.h>

namespace machine {

Job job;
uint32_t block[3], thread;
uint64_t reachable;
float halves[1 << 16];

namespace {

constexpr uint32_t STACK_BYTES = 48 << 10, MOST_SHARED = 227 << 10, MOST_ARGUMENTS = 4096;

#if defined(__x86_64__) && defined(__ELF__)
using Context = void *;

// Saves the registers that a call preserves, and goes on where `to` was saved. The C library's own also asks
// the system for the signal mask, which takes many times as long.
extern "C" void plimsoll_switch(Context *from, Context to);
asm(".pushsection .text\n.hidden plimsoll_switch\n.globl plimsoll_switch\nplimsoll_switch:\n"
    "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
    "mov %rsp, (%rdi); mov %rsi, %rsp\n"
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret\n.popsection");

void switch_to(Context &from, Context &to) { plimsoll_switch(&from, to); }

void prepare(Context &context, uint8_t *stack, uint32_t bytes, void (*start)()) {
    void **const frame = reinterpret_cast<void **>(stack + bytes) - 8;
    frame[6] = reinterpret_cast<void *>(start), context = frame;
}
#else
using Context = ucontext_t;

void switch_to(Context &from, Context &to) { swapcontext(&from, &to); }

void prepare(Context &context, uint8_t *stack, uint32_t bytes, void (*start)()) {
    getcontext(&context);
    context.uc_stack.ss_sp = stack, context.uc_stack.ss_size = bytes;
    makecontext(&context, start, 0);
}
#endif

enum State : uint8_t { READY, MEETING, AT_BARRIER, ENDED };

// What the lanes of a warp do together, once they have all come. It gets the first of them.
using Work = void (*)(uint32_t first);

struct Fiber {
    Context context;
    State state;
    uint64_t reachable;
    Work work;
    const void *in[2];
    void *out;
    uint64_t number;
};

Entry *entries;
const Entry *running;
Fiber fibers[BLOCK_THREADS];
Context host;
// The lanes that are waiting for a team of 32, and for a wave of 64.
uint32_t arrived[2][BLOCK_THREADS / 32];
uint32_t at_barrier, ended, barrier_line;
const char *barrier_file;
char message[512];
alignas(16) uint8_t stacks[BLOCK_THREADS][STACK_BYTES], shared[MOST_SHARED], arguments[MOST_ARGUMENTS];

uint32_t warp_size() { return job.matrices == MFMA ? 64 : 32; }

void resume(Context &from, uint32_t next) {
    thread = next, reachable = fibers[next].reachable;
    if (&from != &fibers[next].context) switch_to(from, fibers[next].context);
}

// Leaves the running thread for the next that is ready: in its own warp if there is one.
void yield(State state) {
    const uint32_t own = thread, step = job.backwards ? ~0u : 1, lanes = warp_size();
    fibers[own].state = state;
    if (at_barrier + ended == BLOCK_THREADS) {
        if (ended == BLOCK_THREADS) switch_to(fibers[own].context, host);
        if (ended > 0) fail("some threads have ended while others wait at a barrier");
        for (Fiber &fiber : fibers) fiber.state = READY;
        at_barrier = 0;
        return resume(fibers[own].context, job.backwards ? BLOCK_THREADS - 1 : 0);
    }
    for (uint32_t turn = 1; turn < lanes; ++turn) {
        const uint32_t next = (own & ~(lanes - 1)) | ((own + turn * step) & (lanes - 1));
        if (fibers[next].state == READY) return resume(fibers[own].context, next);
    }
    for (uint32_t turn = 1; turn < BLOCK_THREADS; ++turn) {
        const uint32_t next = (own + turn * step) % BLOCK_THREADS;
        if (fibers[next].state == READY) return resume(fibers[own].context, next);
    }
    fail("only some lanes of a warp came to a shuffle or a matrix instruction");
}

void start() {
    running->run(arguments);
    if (reachable != job.region_count) fail("a thread ended without waiting for the kernel before");
    ++ended;
    yield(ENDED);
}

// Returns once `lanes` neighbours have come here and `work` is done.
void meet(uint32_t lanes, Work work, const void *a, const void *b, void *out, uint64_t number) {
    Fiber &own = fibers[thread];
    own.work = work, own.in[0] = a, own.in[1] = b, own.out = out, own.number = number;
    const uint32_t first = thread & ~(lanes - 1);
    uint32_t &count = arrived[lanes / 64][first / 32];
    if (++count < lanes) return yield(MEETING);
    count = 0;
    for (uint32_t lane = first; lane < first + lanes; ++lane) {
        if (fibers[lane].work != work) fail("the lanes of a warp came to different instructions");
        fibers[lane].state = READY;
    }
    work(first);
}

void shuffle(uint32_t first) {
    for (uint32_t lane = first; lane < first + 32; ++lane) {
        const uint64_t source = lane ^ fibers[lane].number;
        if (source / 32 != first / 32) fail("a shuffle leaves its team of 32");
        *static_cast<uint32_t *>(fibers[lane].out) = *static_cast<const uint32_t *>(fibers[source].in[0]);
    }
}

// ldmatrix.m8n8.x4: lanes 8m to 8m + 7 name the rows of matrix m. Each four lanes get a row, or else a
// column.
template <bool TRANSPOSED> void load_four(uint32_t first) {
    uint16_t rows[32][8];
    for (uint32_t lane = 0; lane < 32; ++lane) {
        const uint64_t address = fibers[first + lane].number;
        if (address >> OFFSET_BITS != SHARED_REGION) fail("ldmatrix reads only shared memory");
        memcpy(rows[lane], locate(address, 16, 16), 16);
    }
    for (uint32_t lane = 0; lane < 32; ++lane) {
        uint16_t *const out = static_cast<uint16_t *>(fibers[first + lane].out);
        for (uint32_t i = 0; i < 8; ++i) {
            const uint32_t matrix = i / 2, line = lane / 4, place = lane % 4 * 2 + i % 2;
            out[i] = TRANSPOSED ? rows[8 * matrix + place][line] : rows[8 * matrix + line][place];
        }
    }
}

// D += A B, where A is 16 by 16 and B is 16 by N.
template <uint32_t N> struct Product {
    uint32_t first;
    float a[16][16], b[16][N], d[16][N];

    explicit Product(uint32_t its_first) : first(its_first) {}

    float operand(uint32_t lane, uint32_t which, uint32_t i) const {
        return halves[static_cast<const uint16_t *>(
            fibers[first + lane].in[which])[i ^ (which & job.wrong_matrices)]];
    }

    float &result(uint32_t lane, uint32_t i) const {
        return static_cast<float *>(fibers[first + lane].out)[i];
    }

    void multiply() {
        for (uint32_t row = 0; row < 16; ++row) {
            float sums[N] = {};
            for (uint32_t k = 0; k < 16; ++k) {
                for (uint32_t column = 0; column < N; ++column) sums[column] += a[row][k] * b[k][column];
            }
            memcpy(d[row], sums, sizeof(sums));
        }
    }
};

// The fragments of mma.m16n8k16 for halves, as the PTX manual gives them by a lane's group and its place in
// that.
void multiply_mma(uint32_t first) {
    Product<8> p(first);
    for (uint32_t lane = 0; lane < 32; ++lane) {
        const uint32_t group = lane >> 2, place = lane % 4;
        for (uint32_t i = 0; i < 8; ++i) {
            const bool upper = i < 2 || (i >= 4 && i < 6);
            p.a[upper ? group : group + 8][place * 2 + (i & 1) + (i < 4 ? 0 : 8)] = p.operand(lane, 0, i);
        }
        for (uint32_t i = 0; i < 4; ++i)
            p.b[place * 2 + (i & 1) + (i < 2 ? 0 : 8)][group] = p.operand(lane, 1, i);
    }
    p.multiply();
    for (uint32_t lane = 0; lane < 32; ++lane) {
        for (uint32_t i = 0; i < 4; ++i)
            p.result(lane, i) += p.d[(lane >> 2) + (i < 2 ? 0 : 8)][lane % 4 * 2 + (i & 1)];
    }
}

// v_mfma_f32_16x16x16_f16: each 16 lanes have four values of k, and then four rows of the result.
void multiply_mfma(uint32_t first) {
    Product<16> p(first);
    for (uint32_t line = 0; line < 16; ++line) {
        for (uint32_t k = 0; k < 16; ++k) {
            p.a[line][k] = p.operand(16 * (k / 4) + line, 0, k % 4);
            p.b[k][line] = p.operand(16 * (k / 4) + line, 1, k % 4);
        }
    }
    p.multiply();
    for (uint32_t row = 0; row < 16; ++row) {
        for (uint32_t column = 0; column < 16; ++column)
            p.result(16 * (row / 4) + column, row % 4) += p.d[row][column];
    }
}

// v_wmma_f32_16x16x16_f16 in a wave of 32: the upper lanes repeat the lower ones' operands, and get the odd
// rows.
void multiply_wmma(uint32_t first) {
    Product<16> p(first);
    for (uint32_t line = 0; line < 16; ++line) {
        for (uint32_t which = 0; which < 2; ++which) {
            const bool same =
                memcmp(fibers[first + line].in[which], fibers[first + line + 16].in[which], 32) == 0;
            if (!same) fail("the halves of a wave gave WMMA different operands");
        }
        for (uint32_t k = 0; k < 16; ++k)
            p.a[line][k] = p.operand(line, 0, k), p.b[k][line] = p.operand(line, 1, k);
    }
    p.multiply();
    for (uint32_t row = 0; row < 16; ++row) {
        for (uint32_t column = 0; column < 16; ++column)
            p.result(16 * (row % 2) + column, row / 2) += p.d[row][column];
    }
}

void fill_halves() {
    for (uint32_t bits = 0; bits < 1 << 16; ++bits) {
        const int exponent = bits >> 10 & 31, fraction = bits & 1023;
        const float size = exponent == 31 ? (fraction ? __builtin_nanf("") : __builtin_inff())
                           : exponent     ? __builtin_ldexpf(float(1024 + fraction), exponent - 25)
                                          : __builtin_ldexpf(float(fraction), -24);
        halves[bits] = bits >> 15 ? -size : size;
    }
}

const Entry *named(const char *name) {
    const Entry *entry = entries;
    while (entry && strcmp(entry->name, name) != 0) entry = entry->next;
    return entry;
}

// Whether the block ran without a fault.
bool run_block() {
    // Shared memory starts as NaN, in floats and in halves.
    memset(shared, 0xff, job.shared_bytes);
    memset(arrived, 0, sizeof(arrived));
    at_barrier = ended = 0;
    for (uint32_t index = 0; index < BLOCK_THREADS; ++index) {
        // Stacks of different lengths keep their tops out of each other's cache lines.
        prepare(fibers[index].context, stacks[index], STACK_BYTES - index % 64 * 64, start);
        fibers[index].state = READY, fibers[index].reachable = SHARED_REGION + 1;
    }
    resume(host, job.backwards ? BLOCK_THREADS - 1 : 0);
    return message[0] == 0;
}

} // namespace

Entry::Entry(const char *its_name, uint64_t bytes, void (*code)(const void *))
    : name(its_name), argument_bytes(bytes), run(code), next(entries) {
    entries = this;
}

void fail(const char *what) {
    snprintf(message, sizeof(message), "%s, block (%u, %u, %u), thread %u: %s", job.name, block[0], block[1],
             block[2], thread, what);
    switch_to(fibers[thread].context, host);
    __builtin_unreachable();
}

void bad_access(uint64_t address, uint64_t bytes, uint64_t alignment) {
    const uint64_t index = address >> OFFSET_BITS, offset = address & ((1ull << OFFSET_BITS) - 1);
    if (index >= job.region_count) fail("an address is in no allocation");
    if (index >= reachable) fail("memory was touched before waiting for the kernel before");
    char text[160];
    snprintf(text, sizeof(text), "%llu bytes at %llu are %s %s of %llu",
             static_cast<unsigned long long>(bytes), static_cast<unsigned long long>(offset),
             offset % alignment ? "misaligned in" : "outside",
             index == SHARED_REGION ? "shared memory" : "an allocation",
             static_cast<unsigned long long>(job.regions[index].len));
    fail(text);
}

void wait_for_inputs() { reachable = fibers[thread].reachable = job.region_count; }

void prefetch(uint64_t address, uint64_t bytes) {
    reachable = job.region_count;
    if (bytes == 0 || bytes % 16 != 0 || bytes > BLOCK_THREADS * 4096) fail("a prefetch has a bad length");
    locate(address, bytes, 16);
    reachable = fibers[thread].reachable;
}

void barrier(const char *file, uint32_t line) {
    if (at_barrier++ == 0) barrier_file = file, barrier_line = line;
    if (line != barrier_line || (file != barrier_file && strcmp(file, barrier_file) != 0)) {
        fail("the threads of a block wait at different barriers");
    }
    yield(AT_BARRIER);
}

uint32_t shuffle_xor(uint32_t value, uint32_t mask) {
    uint32_t found;
    meet(32, shuffle, &value, nullptr, &found, mask);
    return found;
}

void load_matrices(uint32_t *to, uint64_t row, bool transposed) {
    meet(32, transposed ? load_four<true> : load_four<false>, nullptr, nullptr, to, row);
}

void mma(float *d, const uint32_t *a, const uint32_t *b) { meet(32, multiply_mma, a, b, d, 0); }
void mfma(float *d, const uint32_t *a, const uint32_t *b) { meet(64, multiply_mfma, a, b, d, 0); }
void wmma(float *d, const uint32_t *a, const uint32_t *b) { meet(32, multiply_wmma, a, b, d, 0); }

uint32_t to_half(float x) {
    uint32_t bits;
    memcpy(&bits, &x, 4);
    const uint32_t sign = bits >> 16 & 0x8000, size = bits & 0x7fffffff;
    if (size > 0x7f800000) return 0x7fff;
    if (size >= 0x47800000) return sign | 0x7c00;
    if (size >= 0x38800000) return sign | (size - 0x38000000 + 0xfff + (size >> 13 & 1)) >> 13;
    // Floats just above a half are as far apart as the smallest halves, so the sum rounds to one of those.
    const float sum = __builtin_fabsf(x) + 0.5f;
    memcpy(&bits, &sum, 4);
    return sign | (bits - 0x3f000000);
}

// The size of a kernel's argument, or 0 if there is no such kernel.
extern "C" uint64_t plimsoll_argument_bytes(const char *name) {
    const Entry *const entry = named(name);
    return entry ? entry->argument_bytes : 0;
}

// Runs a launch, and returns what went wrong, or null. Only one may run at a time.
extern "C" const char *plimsoll_emulate(const Job *given) {
    if (halves[1] == 0.0f) fill_halves();
    job = *given, message[0] = 0;
    running = named(job.name);
    if (!running) return "there is no such kernel";
    if (job.argument_bytes != running->argument_bytes || job.argument_bytes > MOST_ARGUMENTS) {
        return "the arguments have the wrong size";
    }
    if (job.shared_bytes > MOST_SHARED) return "no card has that much shared memory";
    memcpy(arguments, job.arguments, job.argument_bytes);
    job.regions[SHARED_REGION] = {shared, job.shared_bytes};
    const uint64_t blocks = uint64_t(job.grid[0]) * job.grid[1] * job.grid[2];
    for (uint64_t turn = 0; turn < blocks; ++turn) {
        uint64_t index = job.backwards ? blocks - 1 - turn : turn;
        for (uint32_t side = 0; side < 3; ++side)
            block[side] = uint32_t(index % job.grid[side]), index /= job.grid[side];
        if (!run_block()) return message;
    }
    return nullptr;
}

} // namespace machine
