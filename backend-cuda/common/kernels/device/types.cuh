// The names that every platform and the generated records share.

using u8 = unsigned char;
using i8 = signed char;
using u16 = unsigned short;
using u32 = unsigned int;
using i32 = int;
using u64 = unsigned long long;
using f32 = float;

// `N` values that are loaded and stored by one instruction.
template <class T, u32 N> struct alignas(sizeof(T) * N) Vector {
    T at[N];

#ifdef __HIP__
    // clang keeps a vector that is only ever assigned as a whole in memory, and not in registers.
    Vector() = default;
    Vector(const Vector &) = default;
    __attribute__((device, always_inline)) void operator=(const Vector &other) {
        _Pragma("unroll") for (u32 i = 0; i < N; ++i) at[i] = other.at[i];
    }
#endif
};

using Chunk = Vector<u32, 4>;
using Float4 = Vector<f32, 4>;
