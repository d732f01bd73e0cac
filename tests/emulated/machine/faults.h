// Kernels that each break one rule, to test that the machine notices.

struct Fault {
    Words memory;
    u32 kind, unused;
};

inline void commit(const Fault &f) {
    if (f.kind == 0) f.memory[0] = 1;
    if (f.kind == 8) return;
    wait_for_inputs();
    if (f.kind == 1) f.memory[thread()] = 1;
    if (f.kind == 2) cast<Chunk>(f.memory + 1)[0] = {};
    if (f.kind == 3) shared_memory()[thread()] = 1;
    if (f.kind == 4 && thread() > 0) barrier();
    if (f.kind == 5 && thread() < 64) barrier();
    if (f.kind == 5 && thread() >= 64) barrier();
    if (f.kind == 6 && thread() % 2 == 0) neighbour(1.0f, 2);
    if (f.kind == 7) f.memory[0] = cast<u32>(shared_memory())[0];
    if (f.kind == 9) start_copy(cast<Chunk>(shared_memory()), cast<Chunk>(f.memory), true);
}

ENTRY(fault, Fault, 1, commit)
