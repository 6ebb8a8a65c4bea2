// The result of a norm's first pass over some of the values that share a mean.
// A `Partial` is `Moments` in forward and `GradientSums` in backward, so that one reduction serves both directions.

#include "epilogue.cl"
#include "moments.cl"

// 64-bit arithmetic would be a third of all instructions, so only the problems that need it get it.
#if WIDE_INDICES
typedef i64 Index;
#else
typedef int Index;
#endif

// The values of PHASE. One launch runs both passes if the blocks that share a mean can wait for each other.
enum { BOTH, REDUCE, APPLY };

// How many partials a thread merges at a time, beside its running one.
#define FAN_IN 8

// In memory a partial is FIELDS reals and, in forward, a count.
#if BACKWARD
typedef GradientSums Partial;
#define FIELDS 2

INLINE real field_of(const Partial partial, const int field) { return field == 0 ? partial.dz : partial.products; }
INLINE Count count_of(const Partial partial) { return 0; }

INLINE Partial partial_of(const real *fields, Count count)
{
    const Partial partial = {fields[0], fields[1]};
    return partial;
}

INLINE Partial merge_partials(const Partial *parts, const int size)
{
    Partial whole = {0, 0};
    EACH(i, size) whole.dz += parts[i].dz, whole.products += parts[i].products;
    return whole;
}
#else
typedef Moments Partial;
#define FIELDS 3

INLINE real field_of(const Partial partial, const int field)
{
    return field == 0 ? partial.sum : field == 1 ? partial.squares : partial.pivot;
}

INLINE Count count_of(const Partial partial) { return partial.count; }

INLINE Partial partial_of(const real *fields, Count count)
{
    const Partial partial = {fields[0], fields[1], fields[2], count};
    return partial;
}

INLINE Partial merge_partials(const Partial *parts, const int size) { return merge_moments(parts, size); }
#endif

INLINE Partial no_partial()
{
    const real zeros[FIELDS] = {0};
    return partial_of(zeros, 0);
}

// Set `whole` to the merge of `partial`, an expression in `index`, for every `step`th index in [start, stop).
#define MERGE_EACH(whole, index, start, stop, step, partial)                  \
    {                                                                         \
        whole = no_partial();                                                 \
        ROLLED for (Index next = start; next < stop; next += FAN_IN * step) { \
            Partial batch[FAN_IN + 1];                                        \
            EACH(i, FAN_IN) {                                                 \
                const Index index = next + i * step;                          \
                batch[i] = index < stop ? (partial) : no_partial();           \
            }                                                                 \
            batch[FAN_IN] = whole;                                            \
            whole = merge_partials(batch, FAN_IN + 1);                        \
        }                                                                     \
    }

// How many of the threads that are at hand share the merging of so many partials.
INLINE int merging_threads(int partials, int at_hand) { return min((partials + FAN_IN - 1) / FAN_IN, at_hand); }

// The lanes [first, stop) of a vector, where a plane does not start or end on a vector's boundary.
INLINE uint lane_bits(int first, int stop) { return ((1u << stop) - 1) & (~0u << first); }

INLINE void write_own_lanes(const int type, GLOBAL void *p, const Raw raw, int first, int stop, const int policy)
{
    if (stop - first == VEC) write_global(type, p, raw, policy);
    else write_lanes(type, p, raw, first, stop);
}
