// Reductions across threads, in a fixed order. Every thread of the group must make the same calls.

enum { SUM, MAX };

// MAX passes over NaN.
INLINE real combine(const int op, real a, real b) { return op == SUM ? a + b : fmax(a, b); }

#if ARCH
#define WARP 32

// The value of the thread whose lane differs from ours by `mask`. The whole warp must call it.
INLINE uint shuffle_word(uint word, int mask)
{
    asm volatile("shfl.sync.bfly.b32 %0, %0, %1, 31, 0xffffffff;" : "+r"(word) : "r"(mask));
    return word;
}

INLINE real shuffle_xor(real value, int mask)
{
#if REAL_IS_DOUBLE
    const u64 bits = as_ulong(value);
    return as_double((u64)shuffle_word(bits >> 32, mask) << 32 | shuffle_word(bits, mask));
#else
    return as_float(shuffle_word(as_uint(value), mask));
#endif
}

INLINE real warp_reduce(const int op, real value, const int lanes)
{
    UNROLL for (int mask = lanes / 2; mask > 0; mask /= 2) value = combine(op, value, shuffle_xor(value, mask));
    return value;
}

#define TEAM_SCRATCH (GROUP / WARP)
#else
#define TEAM_SCRATCH GROUP
#endif

// Reduce each of `count` values over a team of neighbouring threads, and give all of them the results.
// `team` is a power of two, or the whole group. `scratch` holds count * TEAM_SCRATCH reals, and is free on return.
INLINE void team_reduce(const int op, real *values, const int count, const int team, LOCAL real *scratch)
{
    if (team == 1) return;
    const int thread = thread_id();
#if ARCH
    EACH(i, count) values[i] = warp_reduce(op, values[i], team < WARP ? team : WARP);
    if (team <= WARP) return;
    EACH(i, count)
        if (thread % WARP == 0) scratch[i * TEAM_SCRATCH + thread / WARP] = values[i];
    sync_group();
    const int warps = team / WARP, first = thread / team * warps;
    EACH(i, count) {
        const int lanes = warps <= 2 ? 2 : warps <= 4 ? 4 : warps <= 8 ? 8 : warps <= 16 ? 16 : 32;
        const real nothing = op == SUM ? 0 : -INFINITY;
        const real part = thread % lanes < warps ? scratch[i * TEAM_SCRATCH + first + thread % lanes] : nothing;
        values[i] = warp_reduce(op, part, lanes);
    }
    sync_group();
#else
#if HAS_SUBGROUPS
    // Which threads share a sub-group is the device's choice, so only a whole group can use them.
    if (team == GROUP) {
        for (int i = 0; i < count; i++) {
            const real part = op == SUM ? sub_group_reduce_add(values[i]) : sub_group_reduce_max(values[i]);
            if (get_sub_group_local_id() == 0) scratch[i * GROUP + get_sub_group_id()] = part;
        }
        sync_group();
        for (int i = 0; i < count; i++) {
            values[i] = scratch[i * GROUP];
            for (uint part = 1; part < get_num_sub_groups(); part++)
                values[i] = combine(op, values[i], scratch[i * GROUP + part]);
        }
        sync_group();
        return;
    }
#endif
    // Two rounds of short serial sums: fewer barriers than a tree, and no assumption about warps.
    const int member = thread % team, first = thread - member;
    const int leaders = team <= 16 ? team : 16;
    for (int i = 0; i < count; i++) scratch[i * GROUP + thread] = values[i];
    sync_group();
    if (team > leaders) {
        for (int i = 0; i < count && member < leaders; i++) {
            for (int other = member + leaders; other < team; other += leaders)
                values[i] = combine(op, values[i], scratch[i * GROUP + first + other]);
            scratch[i * GROUP + thread] = values[i];
        }
        sync_group();
    }
    for (int i = 0; i < count; i++) {
        values[i] = scratch[i * GROUP + first];
        for (int other = 1; other < leaders; other++)
            values[i] = combine(op, values[i], scratch[i * GROUP + first + other]);
    }
    sync_group();
#endif
}

// Reduce each lane of `vec` over the threads that share `thread_id() % across`, and give all of them the results.
// `across` divides GROUP. `scratch` holds GROUP * VEC reals, and is free again on return.
INLINE Vec column_reduce(const int op, Vec vec, const int across, LOCAL real *scratch)
{
    const int thread = thread_id();
    if (across == GROUP) return vec;
    int step = across;
#if ARCH
    if (WARP % across == 0) {
        EACH_LANE(lane)
            UNROLL for (int mask = WARP / 2; mask >= across; mask /= 2)
                vec.at[lane] = combine(op, vec.at[lane], shuffle_xor(vec.at[lane], mask));
        step = WARP;
    }
#endif
    // Each of the group's columns then goes to one thread. Rows of scratch hold one value of every column.
    const int columns = across * VEC, depth = GROUP / step;
    if (thread % step < across)
        EACH_LANE(lane) scratch[thread / step * columns + lane * across + thread % step] = vec.at[lane];
    sync_group();
    for (int column = thread; column < columns; column += GROUP) {
        real value = scratch[column];
        UNROLL for (int row = 1; row < depth; row++) value = combine(op, value, scratch[row * columns + column]);
        scratch[column] = value;
    }
    sync_group();
    EACH_LANE(lane) vec.at[lane] = scratch[lane * across + thread % across];
    sync_group();
    return vec;
}
