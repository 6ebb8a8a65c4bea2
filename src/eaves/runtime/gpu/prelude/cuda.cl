// The dialect that kernels are written in, as CUDA. opencl.cl defines the same names.
//
// Every kernel is compiled after its constants and this prelude: the dialect, math.cl, memory.cl and reduce.cl. Grids
// and blocks have one dimension.

typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned int uint;
typedef long long i64;
typedef unsigned long long u64;

#if CLUSTER > 1
#define KERNEL extern "C" __global__ void __launch_bounds__(BLOCK_SIZE, MIN_BLOCKS) __cluster_dims__(CLUSTER)
#else
#define KERNEL extern "C" __global__ void __launch_bounds__(BLOCK_SIZE, MIN_BLOCKS)
#endif
#define INLINE static __device__ __forceinline__
#define GLOBAL
#define LOCAL  // It qualifies a pointer to SHARED memory.
#define SHARED __shared__
#define DYNAMIC_SHARED(name) extern __shared__ __align__(128) uchar name[]
#define ALIGNED(bytes) __align__(bytes)
#define RESTRICT __restrict__
#define UNROLL _Pragma("unroll")
#define INFINITY __int_as_float(0x7f800000)

#define as_float __uint_as_float
#define as_uint __float_as_uint
#define as_double(bits) __longlong_as_double(bits)
#define as_ulong(value) ((u64)__double_as_longlong(value))
#define popcount __popc

INLINE u64 multiply_high(u64 a, u64 b) { return __umul64hi(a, b); }

INLINE int thread_id() { return threadIdx.x; }
INLINE i64 block_id() { return blockIdx.x; }
INLINE i64 block_count() { return gridDim.x; }
INLINE void sync_block() { __syncthreads(); }

// A launch with `Grid.dependent_launch` may start once every block of the one before has called `launch_dependents` or
// ended. It must call `wait_for_previous_kernel` before it touches memory that any earlier launch may use.
// What those launches write must not be `const RESTRICT` in it, or the compiler may move the loads before the wait.
INLINE void launch_dependents()
{
#if ARCH >= 90
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

INLINE void wait_for_previous_kernel()
{
#if ARCH >= 90
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Wait for all blocks of a `Grid.cooperative` launch, and see what they wrote. This is the code of cooperative_groups'
// grid.sync(), whose headers NVRTC does not have: the driver provides the counter, and its top bit flips when all came.
INLINE void sync_grid()
{
    sync_block();
    if (thread_id() == 0) {
        uint high, low, before, now;
        asm("mov.u32 %0, %%envreg1; mov.u32 %1, %%envreg2;" : "=r"(high), "=r"(low));
        const u64 counter = ((u64)high << 32 | low) + 4;
        const uint increment = blockIdx.x == 0 ? 0x80000001 - gridDim.x : 1;
        asm volatile("atom.add.release.gpu.u32 %0, [%1], %2;" : "=r"(before) : "l"(counter), "r"(increment)
                     : "memory");
        do asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(now) : "l"(counter) : "memory");
        while ((int)(before ^ now) >= 0);
    }
    sync_block();
}

#if CLUSTER > 1
INLINE void cluster_arrive() { asm volatile("barrier.cluster.arrive;" ::: "memory"); }
INLINE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// The same shared variable in another block of the cluster. That block must have started, and must not have ended.
template <typename T> INLINE T *in_peer(T *shared, int rank)
{
    T *peer;
    asm("mapa.u64 %0, %1, %2;" : "=l"(peer) : "l"(shared), "r"(rank));
    return peer;
}
#endif
