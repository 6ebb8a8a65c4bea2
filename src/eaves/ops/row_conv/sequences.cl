// Where sequences begin and end. cpu_sequences.py is the twin of this file.
//
// All rows form one range, which is cut into tiles regardless of the sequences. A thread walks its tile segment by
// segment: a segment is the part of one sequence, with the padding after it, that lies in the tile.

// What the `Dims cut` of a kernel holds, and what its `bounds` may be.
enum { SEQUENCES, TIME, BOUNDS, BOUND_BYTES };
enum { NO_BOUNDS, LENGTHS, STARTS };

// The axes of an array of rows.
enum { BY_SEQUENCE, BY_ROW, BY_CHANNEL };

// Further than any filter reaches, so that distances fit an int.
#define FAR (1 << 30)

// Times count from the segment's first row.
typedef struct {
    i64 sequence;
    i64 row;       // Where time 0 lies along the arrays' time axis.
    int skipped;   // The tile's rows before this segment.
    int earliest;  // The sequence's first row: 0 or less.
    int end;       // One past its last row.
    int rows;      // In the tile, with padding.
    int live;      // In the tile, without.
    bool opens;    // Whether the sequence begins in this tile. That holds for one tile, even if it is empty.
} Segment;

typedef struct {
    GLOBAL const char *bounds;
    Dims cut;
    i64 start, stop, sequence;
    i64 used;  // Packed rows from here on are padding.
} Walk;

// Bounds may hold anything, so each is clamped as it is read.
INLINE i64 bound_at(const Walk *walk, i64 index, i64 most)
{
    const bool is_wide = walk->cut.at[BOUND_BYTES] == 8;
    const i64 bound = is_wide ? ((GLOBAL const i64 *)walk->bounds)[index] : ((GLOBAL const int *)walk->bounds)[index];
    return clamp_i64(bound, 0, most);
}

INLINE bool is_packed(const Dims cut) { return cut.at[BOUNDS] == STARTS; }

INLINE Walk walk_of(GLOBAL const char *bounds, const Dims cut)
{
    Walk walk = {bounds, cut, 0, 0, 0, 0};
    if (is_packed(cut)) walk.used = bound_at(&walk, cut.at[SEQUENCES], cut.at[TIME]);
    return walk;
}

INLINE i64 first_row(const Walk *walk, i64 sequence)
{
    if (!is_packed(walk->cut)) return sequence * walk->cut.at[TIME];
    return sequence == 0 ? 0 : bound_at(walk, sequence, walk->used);
}

INLINE i64 length_of(const Walk *walk, i64 sequence, i64 first)
{
    if (is_packed(walk->cut)) return max_i64(bound_at(walk, sequence + 1, walk->used) - first, 0);
    return walk->cut.at[BOUNDS] == LENGTHS ? bound_at(walk, sequence, walk->cut.at[TIME]) : walk->cut.at[TIME];
}

// A walk over the rows [start, stop), from the last sequence that begins before them.
INLINE Walk walk_from(Walk walk, i64 start, i64 stop)
{
    walk.start = start, walk.stop = stop, walk.sequence = 0;
    if (is_packed(walk.cut)) {
        for (i64 beyond = walk.cut.at[SEQUENCES]; beyond - walk.sequence > 1;) {
            const i64 middle = (walk.sequence + beyond) >> 1;
            if (bound_at(&walk, middle, walk.used) < start) walk.sequence = middle;
            else beyond = middle;
        }
    } else if (start > 0) {
        walk.sequence = (u64)(start - 1) / (u64)walk.cut.at[TIME];
    }
    return walk;
}

INLINE bool next_segment(Walk *walk, Segment *segment)
{
    const i64 sequence = walk->sequence, count = walk->cut.at[SEQUENCES], time = walk->cut.at[TIME];
    if (sequence >= count) return false;
    const bool packed = is_packed(walk->cut);
    const i64 first = first_row(walk, sequence), end = first + length_of(walk, sequence, first);
    const i64 next = !packed ? first + time : sequence == count - 1 ? time : end;
    const i64 anchor = clamp_i64(first, walk->start, walk->stop);
    segment->sequence = sequence;
    segment->row = packed ? anchor : anchor - first;
    segment->skipped = anchor - walk->start;
    segment->earliest = clamp_i64(first - anchor, -FAR, 0);
    segment->end = clamp_i64(end - anchor, -FAR, FAR);
    segment->rows = clamp_i64(next, anchor, walk->stop) - anchor;
    segment->live = max(min(segment->end, segment->rows), 0);
    segment->opens = first == anchor;
    // Empty sequences after the last row fall to the last tile.
    const bool is_last_tile = walk->stop == (packed ? time : count * time);
    walk->sequence = next < walk->stop || is_last_tile ? sequence + 1 : count;
    return true;
}

#define EACH_SEGMENT(segment, walk) for (Segment segment; next_segment(&walk, &segment);)
