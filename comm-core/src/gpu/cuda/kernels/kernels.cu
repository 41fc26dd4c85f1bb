// The GPU's arithmetic. Every result has the bits that the CPU's kernels give (comm-core/src/kernel).
//
// `scripts/kernels` compiles this file to kernels.ptx, with fused multiply-adds turned off. The GPU
// simulator compiles it for the host, and supplies its own `memory`. It includes no header, so that
// neither needs a CUDA toolkit.

typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

#ifdef __CUDA_ARCH__
template <class T> __device__ T &memory(u64 address) { return *(T *)address; }
#endif

// The arguments of each kind of kernel. launch.rs has the same structs, and says what they mean.

enum Op : u32 { SUM, PROD, MIN, MAX, AVG, BIT_AND, BIT_OR, BIT_XOR };

struct FoldArguments {
    u64 out, first, rest, count;
    u32 in_rest, ranks;
    Op op;
};

struct ScanArguments {
    u64 operands, count, identity[2];
    u32 ranks, is_exclusive;
    Op op;
};

struct DivideArguments {
    u64 out, input, count, pitch;
    u32 ranks;
};

struct ConvertArguments {
    u64 out, input, count;
};

// Each dtype is a struct. It loads a `Stored` element into the `Held` type that a fold works in,
// combines two held values, divides one by a number of ranks, and stores it again.

template <class T> struct Integer {
    typedef T Stored;
    typedef T Held;

    static __device__ T load(T stored) { return stored; }
    static __device__ T store(T held) { return held; }

    // Unsigned arithmetic wraps, where signed overflow would be undefined.
    static __device__ T apply(Op op, T a, T b) {
        switch (op) {
        case PROD: return (T)((u64)a * (u64)b);
        case MIN: return a < b ? a : b;
        case MAX: return a > b ? a : b;
        case BIT_AND: return a & b;
        case BIT_OR: return a | b;
        case BIT_XOR: return a ^ b;
        default: return (T)((u64)a + (u64)b);
        }
    }

    // The number of ranks may not fit in T, so the division is done in T's promoted type.
    static __device__ T divide(T sum, u32 ranks) { return (T)(sum / (decltype(+sum))ranks); }
};

// A peer may send any byte for a bool.
struct Bool : Integer<u8> {
    static __device__ u8 load(u8 stored) { return stored != 0; }

    static __device__ u8 apply(Op op, u8 a, u8 b) {
        return Integer<u8>::apply(op == SUM ? BIT_OR : op, a, b);
    }
};

__device__ inline u32 to_bits(float value) { return __float_as_uint(value); }
__device__ inline u64 to_bits(double value) { return (u64)__double_as_longlong(value); }
__device__ inline float from_bits(u32 bits) { return __uint_as_float(bits); }
__device__ inline double from_bits(u64 bits) { return __longlong_as_double((i64)bits); }

// Every NaN is stored as the positive quiet NaN with no payload.
__device__ inline u32 canonical_bits(float value) {
    return value != value ? 0x7fc00000u : to_bits(value);
}
__device__ inline u64 canonical_bits(double value) {
    return value != value ? 0x7ff8000000000000ull : to_bits(value);
}

template <class T> struct Float {
    typedef T Stored;
    typedef T Held;

    static __device__ T load(T stored) { return stored; }
    static __device__ T store(T held) { return from_bits(canonical_bits(held)); }

    // Equal floats differ at most in the sign of zero, so merging their bits puts -0 below +0.
    static __device__ T apply(Op op, T a, T b) {
        switch (op) {
        case PROD: return a * b;
        case MIN: return a == b ? from_bits(to_bits(a) | to_bits(b)) : a < b || b != b ? a : b;
        case MAX: return a == b ? from_bits(to_bits(a) & to_bits(b)) : a > b || b != b ? a : b;
        default: return a + b;
        }
    }

    static __device__ T divide(T sum, u32 ranks) { return sum / (T)ranks; }
};

template <class T> struct Complex {
    struct Held {
        T re, im;
    };
    typedef Held Stored;

    static __device__ Held load(Held stored) { return stored; }

    static __device__ Held store(Held held) {
        return {Float<T>::store(held.re), Float<T>::store(held.im)};
    }

    static __device__ Held apply(Op op, Held a, Held b) {
        if (op == PROD) return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
        return {a.re + b.re, a.im + b.im};
    }

    static __device__ Held divide(Held sum, u32 ranks) {
        return {sum.re / (T)ranks, sum.im / (T)ranks};
    }
};

// bf16 is the upper half of an f32.
struct Bf16 : Float<float> {
    typedef u16 Stored;
    static const u32 FRACTION = 7;

    static __device__ float load(u16 stored) { return from_bits((u32)stored << 16); }

    // Rounds to the nearest, with ties to even.
    static __device__ u16 store(float held) {
        u32 bits = canonical_bits(held);
        return (u16)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
    }
};

// A float with a shorter exponent than f32's, which is held in an f32. `GREATEST` is the greatest
// magnitude that is not NaN: infinity, or the value at which a type with no infinity saturates.
template <class Bits, u32 FRACTION_BITS, u32 GREATEST, u32 QUIET_NAN, bool HAS_INFINITY>
struct SmallFloat : Float<float> {
    typedef Bits Stored;
    static const u32 FRACTION = FRACTION_BITS;
    static const u32 WIDTH = 8 * sizeof(Bits);
    static const u32 SIGN = 1u << (WIDTH - 1);
    // How many bits of an f32's fraction do not fit.
    static const u32 DROPPED = 23 - FRACTION;
    // The difference between the exponent biases, in place in an f32.
    static const u32 REBIAS = (128 - (1u << (WIDTH - FRACTION - 2))) << 23;
    // The bits of the least normal value, as an f32.
    static const u32 LEAST_NORMAL = REBIAS + (1u << 23);
    // The bits of the f32 whose last place is worth one of this type's subnormal steps.
    static const u32 SUBNORMAL_BASE = LEAST_NORMAL + (DROPPED << 23);

    static __device__ float load(Bits stored) {
        u32 magnitude = stored & (SIGN - 1);
        u32 bits = (magnitude << DROPPED) + REBIAS;
        if (magnitude < 1u << FRACTION) {
            bits = to_bits(from_bits(SUBNORMAL_BASE + magnitude) - from_bits(SUBNORMAL_BASE));
        } else if (magnitude > GREATEST || (HAS_INFINITY && magnitude == GREATEST)) {
            bits |= 0x7f800000u;
        }
        return from_bits(bits | (u32)(stored & SIGN) << (32 - WIDTH));
    }

    // Rounds to the nearest, with ties to even.
    static __device__ Bits store(float held) {
        if (held != held) return QUIET_NAN;
        u32 bits = to_bits(held) & 0x7fffffffu;
        u32 magnitude;
        if (bits < LEAST_NORMAL) {
            // The addition does the rounding.
            magnitude = to_bits(from_bits(bits) + from_bits(SUBNORMAL_BASE)) - SUBNORMAL_BASE;
        } else {
            u32 to_even = (1u << (DROPPED - 1)) - 1 + (bits >> DROPPED & 1);
            magnitude = (bits - REBIAS + to_even) >> DROPPED;
        }
        if (magnitude > GREATEST) magnitude = GREATEST;
        return (Bits)(magnitude | (to_bits(held) >> (32 - WIDTH) & SIGN));
    }
};

typedef SmallFloat<u16, 10, 0x7c00, 0x7e00, true> F16;
typedef SmallFloat<u8, 3, 0x7e, 0x7f, false> E4M3;
typedef SmallFloat<u8, 2, 0x7c, 0x7e, true> E5M2;

// A thread works on four consecutive elements at a time. It moves them in one access where they are
// aligned, which a GPU needs to reach its memory's bandwidth.

const u32 PACK = 4;

template <class T> struct alignas(PACK * sizeof(T) < 16 ? PACK * sizeof(T) : 16) Pack {
    T at[PACK];
};

// Loads the pack that begins at element `index` of an array of `count` elements.
template <class T> __device__ Pack<T> load_pack(u64 array, u64 index, u64 count) {
    u64 address = array + index * sizeof(T);
    if (index + PACK <= count && address % alignof(Pack<T>) == 0) return memory<Pack<T>>(address);
    Pack<T> pack = {};
    for (u32 lane = 0; lane < PACK; lane++) {
        if (index + lane < count) pack.at[lane] = memory<T>(address + lane * sizeof(T));
    }
    return pack;
}

template <class T> __device__ void store_pack(u64 array, u64 index, u64 count, Pack<T> pack) {
    u64 address = array + index * sizeof(T);
    if (index + PACK <= count && address % alignof(Pack<T>) == 0) {
        memory<Pack<T>>(address) = pack;
        return;
    }
    for (u32 lane = 0; lane < PACK; lane++) {
        if (index + lane < count) memory<T>(address + lane * sizeof(T)) = pack.at[lane];
    }
}

// The threads of the grid take turns at the packs.
__device__ inline u64 first_index() { return PACK * ((u64)blockIdx.x * blockDim.x + threadIdx.x); }
__device__ inline u64 index_step() { return PACK * (u64)gridDim.x * blockDim.x; }

// The left fold, so far, of one pack of each operand.
template <class D> struct Running {
    typedef Pack<typename D::Stored> Elements;
    typename D::Held held[PACK];

    __device__ Running(Elements first) {
        for (u32 lane = 0; lane < PACK; lane++) held[lane] = D::load(first.at[lane]);
    }

    __device__ void include(Op op, Elements next) {
        for (u32 lane = 0; lane < PACK; lane++) {
            held[lane] = D::apply(op, held[lane], D::load(next.at[lane]));
        }
    }

    __device__ Elements result(Op op, u32 ranks) const {
        Elements result;
        for (u32 lane = 0; lane < PACK; lane++) {
            result.at[lane] = D::store(op == AVG ? D::divide(held[lane], ranks) : held[lane]);
        }
        return result;
    }
};

template <class D> __device__ void fold(FoldArguments job) {
    typedef typename D::Stored T;
    for (u64 index = first_index(); index < job.count; index += index_step()) {
        Running<D> running(load_pack<T>(job.first, index, job.count));
#pragma unroll 1
        for (u32 operand = 0; operand < job.in_rest; operand++) {
            u64 array = job.rest + operand * job.count * sizeof(T);
            running.include(job.op, load_pack<T>(array, index, job.count));
        }
        store_pack(job.out, index, job.count, running.result(job.op, job.ranks));
    }
}

template <class D> __device__ void scan(ScanArguments job) {
    typedef typename D::Stored T;
    Pack<T> identity;
    for (u32 lane = 0; lane < PACK; lane++) memcpy(&identity.at[lane], job.identity, sizeof(T));
    for (u64 index = first_index(); index < job.count; index += index_step()) {
        Running<D> running(identity);
        Pack<T> exclusive = identity;
#pragma unroll 1
        for (u32 rank = 0; rank < job.ranks; rank++) {
            u64 array = job.operands + rank * job.count * sizeof(T);
            Pack<T> operand = load_pack<T>(array, index, job.count);
            // Adding the identity would turn -0 into +0, so the fold starts from the first operand.
            if (rank == 0) {
                running = Running<D>(operand);
            } else {
                running.include(job.op, operand);
            }
            Pack<T> inclusive = running.result(job.op, rank + 1);
            store_pack(array, index, job.count, job.is_exclusive ? exclusive : inclusive);
            exclusive = inclusive;
        }
    }
}

// A conversion keeps a NaN's sign and the top of its payload, and makes it quiet, as the CPU's do.
template <class D> __device__ u32 widened(u16 narrow) {
    float wide = D::load(narrow);
    return wide != wide ? to_bits(wide) | 0x00400000u : to_bits(wide);
}

template <class D> __device__ u16 narrowed(u32 wide) {
    float value = from_bits(wide);
    u16 narrow = D::store(value);
    if (value != value) narrow |= (wide >> 16 & 0x8000) | (wide & 0x007fffff) >> (23 - D::FRACTION);
    return narrow;
}

template <class To, class From, To (*EACH)(From)> __device__ void convert(ConvertArguments job) {
    for (u64 index = first_index(); index < job.count; index += index_step()) {
        Pack<From> given = load_pack<From>(job.input, index, job.count);
        Pack<To> converted;
        for (u32 lane = 0; lane < PACK; lane++) converted.at[lane] = EACH(given.at[lane]);
        store_pack(job.out, index, job.count, converted);
    }
}

// The entry points. Their names end in the dtype's.

extern "C" __global__ void divide_parts_f16(DivideArguments job) {
    for (u64 index = first_index(); index < job.count; index += index_step()) {
#pragma unroll 1
        for (u32 part = 0; part < job.ranks; part++) {
            Running<F16> running(load_pack<u16>(job.input + part * job.pitch, index, job.count));
            u64 out = job.out + part * job.count * sizeof(u16);
            store_pack(out, index, job.count, running.result(AVG, job.ranks));
        }
    }
}

#define CONVERSIONS(name, D)                                                                       \
    extern "C" __global__ void widen_##name(ConvertArguments job) {                                \
        convert<u32, u16, widened<D>>(job);                                                        \
    }                                                                                              \
    extern "C" __global__ void narrow_##name(ConvertArguments job) {                               \
        convert<u16, u32, narrowed<D>>(job);                                                       \
    }

CONVERSIONS(f16, F16)
CONVERSIONS(bf16, Bf16)

#define EACH_DTYPE(DO)                                                                             \
    DO(bool, Bool)                                                                                 \
    DO(i8, Integer<i8>)                                                                            \
    DO(i16, Integer<i16>)                                                                          \
    DO(i32, Integer<i32>)                                                                          \
    DO(i64, Integer<i64>)                                                                          \
    DO(u8, Integer<u8>)                                                                            \
    DO(u16, Integer<u16>)                                                                          \
    DO(u32, Integer<u32>)                                                                          \
    DO(u64, Integer<u64>)                                                                          \
    DO(f8e4m3, E4M3)                                                                               \
    DO(f8e5m2, E5M2)                                                                               \
    DO(f16, F16)                                                                                   \
    DO(bf16, Bf16)                                                                                 \
    DO(f32, Float<float>)                                                                          \
    DO(f64, Float<double>)                                                                         \
    DO(complex_f32, Complex<float>)                                                                \
    DO(complex_f64, Complex<double>)

#define REDUCTIONS(name, D)                                                                        \
    extern "C" __global__ void fold_##name(FoldArguments job) { fold<D>(job); }                    \
    extern "C" __global__ void scan_##name(ScanArguments job) { scan<D>(job); }

EACH_DTYPE(REDUCTIONS)
