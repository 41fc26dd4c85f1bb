// The library's GPU kernels, compiled for the host, with what CUDA would give them. kernels.rs is the
// other half.

#include <stddef.h>
#include <stdint.h>
#include <string.h>

// Some device memory that a launch uses. While it runs, `copy` has those bytes.
struct Extent {
    uint64_t address, len;
    bool is_written;
    uint8_t *copy;
};

const int EXTENTS = 3;

extern "C" [[noreturn]] void gpuSimBadAccess(uint64_t address, uint64_t len);

static thread_local const Extent *extents;
static thread_local struct {
    unsigned x;
} gridDim, blockDim, blockIdx, threadIdx;

// As on a GPU, an access must be aligned for its type.
template <class T> static T &memory(uint64_t address) {
    for (int index = 0; index < EXTENTS && address % alignof(T) == 0; index++) {
        const Extent &extent = extents[index];
        if (address >= extent.address && address + sizeof(T) <= extent.address + extent.len) {
            return *(T *)(extent.copy + (address - extent.address));
        }
    }
    gpuSimBadAccess(address, sizeof(T));
}

template <class To, class From> static To same_bits(From from) {
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

#define __device__
#define __global__
#define __float_as_uint same_bits<uint32_t, float>
#define __uint_as_float same_bits<float, uint32_t>
#define __double_as_longlong same_bits<int64_t, double>
#define __longlong_as_double same_bits<double, int64_t>

#include "kernels.cu"

// What each kind of kernel may touch. The written extent comes first.

template <class D> static void fold_extents(const FoldArguments &job, Extent *all) {
    u64 len = job.count * sizeof(typename D::Stored);
    all[0] = {job.out, len, true, nullptr};
    all[1] = {job.first, job.first == job.out ? 0 : len, false, nullptr};
    all[2] = {job.rest, job.in_rest * len, false, nullptr};
}

template <class D> static void scan_extents(const ScanArguments &job, Extent *all) {
    all[0] = {job.operands, job.ranks * job.count * sizeof(typename D::Stored), true, nullptr};
}

static void divide_extents(const DivideArguments &job, Extent *all) {
    all[0] = {job.out, job.ranks * job.count * 2, true, nullptr};
    all[1] = {job.input, (job.ranks - 1) * job.pitch + job.count * 2, false, nullptr};
}

template <int TO, int FROM> static void convert_extents(const ConvertArguments &job, Extent *all) {
    all[0] = {job.out, job.count * TO, true, nullptr};
    all[1] = {job.input, job.count * FROM, false, nullptr};
}

struct Kernel {
    const char *name;
    size_t argument_bytes;
    void (*find_extents)(const void *arguments, Extent *all);
    void (*run)(const void *arguments, const Extent *all, unsigned blocks, unsigned threads);
};

template <class Arguments> static Arguments read_arguments(const void *bytes) {
    Arguments arguments;
    memcpy(&arguments, bytes, sizeof arguments);
    return arguments;
}

template <class Arguments, void (*BODY)(Arguments), void (*FIND)(const Arguments &, Extent *)>
constexpr Kernel kernel(const char *name) {
    auto find_extents = [](const void *bytes, Extent *all) {
        FIND(read_arguments<Arguments>(bytes), all);
    };
    auto run = [](const void *bytes, const Extent *all, unsigned blocks, unsigned threads) {
        extents = all;
        gridDim.x = blocks;
        blockDim.x = threads;
        for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) {
            for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++) {
                BODY(read_arguments<Arguments>(bytes));
            }
        }
    };
    return {name, sizeof(Arguments), find_extents, run};
}

#define KERNEL(name, Arguments, ...) kernel<Arguments, name, __VA_ARGS__>(#name),
#define FOLD_AND_SCAN(name, D)                                                                     \
    KERNEL(fold_##name, FoldArguments, fold_extents<D>)                                            \
    KERNEL(scan_##name, ScanArguments, scan_extents<D>)

static constexpr Kernel KERNELS[] = {
    EACH_DTYPE(FOLD_AND_SCAN)
    KERNEL(divide_parts_f16, DivideArguments, divide_extents)
    KERNEL(widen_f16, ConvertArguments, convert_extents<4, 2>)
    KERNEL(widen_bf16, ConvertArguments, convert_extents<4, 2>)
    KERNEL(narrow_f16, ConvertArguments, convert_extents<2, 4>)
    KERNEL(narrow_bf16, ConvertArguments, convert_extents<2, 4>)
};

extern "C" const Kernel *find_kernel(const char *name) {
    for (const Kernel &kernel : KERNELS) {
        if (strcmp(kernel.name, name) == 0) return &kernel;
    }
    return nullptr;
}
