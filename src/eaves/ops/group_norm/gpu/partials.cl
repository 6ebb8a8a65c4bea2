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

#define MERGE_STORED(whole, index, start, stop, step, stored) \
    MERGE_EACH(whole, index, start, stop, step, from_stored(stored))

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
        const int members = merging_threads(length, most_members);
        if (member < members) {
            Partial whole;
            MERGE_STORED(whole, index, member, length, members, *entry(buffer, first + index * runs.stride))
            *entry(buffer, first + member * runs.stride) = to_stored(whole);
        }
        sync_block();
        length = members;
    }
}
