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
};

using Chunk = Vector<u32, 4>;
using Float4 = Vector<f32, 4>;
