// Partial sums on their way from threads to groups: how they are stored, and how a block merges runs of them.
// Forward's are moments. Backward's are the sums of dz and of dz * (x - mean).

#include "../../common/gpu/partial.cl"

// A `Partial` in shared or global memory, moved by one instruction. `stored_bytes` in tiling.py follows this.
#define STORED_FIELDS (BACKWARD ? 2 : 4)

typedef struct ALIGNED(STORED_FIELDS * sizeof(real)) {
    real fields[STORED_FIELDS];
} Stored;

INLINE Stored to_stored(const Partial partial)
{
    Stored stored;
    EACH(field, STORED_FIELDS)
        stored.fields[field] = field < FIELDS ? field_of(partial, field) : (real)count_of(partial);
    return stored;
}

INLINE Partial from_stored(const Stored stored) { return partial_of(stored.fields, stored.fields[STORED_FIELDS - 1]); }

// Set `whole` to the merge of `stored`, an expression in `index`, for every `step`th index in [start, stop).
#define MERGE_STORED(whole, index, start, stop, step, stored)                  \
    {                                                                          \
        whole = no_partial();                                                  \
        ROLLED for (Index next = start; next < stop; next += FAN_IN * step) {  \
            Partial batch[FAN_IN + 1];                                         \
            EACH(i, FAN_IN) {                                                  \
                const Index index = next + i * step;                           \
                batch[i] = index < stop ? from_stored(stored) : no_partial();  \
            }                                                                  \
            batch[FAN_IN] = whole;                                             \
            whole = merge_partials(batch, FAN_IN + 1);                         \
        }                                                                      \
    }

// The block's buffer has a gap after every eight entries, so that threads with eight each write to different banks.
INLINE LOCAL Stored *entry(LOCAL Stored *buffer, uint index) { return buffer + index + index / 8; }

// Entries of the buffer that are to be merged: run `r` has those at `r * pitch + i * stride`, for `i < length`.
typedef struct {
    int count, length, pitch, stride;
} Runs;

// Merge each run into its first entry, in a fixed order. The whole block must call this, just after it has written the
// entries. Each round leaves a run one entry for each of the threads that shared it.
INLINE void merge_runs(LOCAL Stored *buffer, const Runs runs)
{
    const uint member = (uint)thread_id() / runs.count, first = (uint)thread_id() % runs.count * runs.pitch;
    const int most_members = (uint)BLOCK_SIZE / runs.count;
    int length = runs.length;
    sync_block();
    ROLLED while (length > 1) {
        const int members = min((length + FAN_IN - 1) / FAN_IN, most_members);
        if (member < members) {
            Partial whole;
            MERGE_STORED(whole, index, member, length, members, *entry(buffer, first + index * runs.stride))
            *entry(buffer, first + member * runs.stride) = to_stored(whole);
        }
        sync_block();
        length = members;
    }
}
