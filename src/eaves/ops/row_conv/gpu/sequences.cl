// Finds where sequences begin and end. cpu/sequences.py does the same for the CPU.
//
// All rows form one range, which is cut into tiles regardless of the sequences. A thread goes through its tile segment
// by segment. A segment is the part of one sequence, with the padding after it, that lies in the tile.

// What the array `bounds` holds.
enum { NO_BOUNDS, LENGTHS, STARTS };

typedef struct {
    i64 count;
    i64 time;  // The length of the arrays' time axis, which packed sequences share.
    i64 bounds_kind, bound_bytes;
} Sequences;

// The strides of an array of rows, in elements.
typedef struct {
    i64 sequence, row, channel;
} Strides;

// Distances are clamped to this, which is further than any filter reaches, so that they fit an int.
#define FAR (1 << 30)

// A segment's times count from its first row.
typedef struct {
    i64 sequence;
    i64 row;       // Where time 0 lies along the arrays' time axis.
    int skipped;   // How many of the tile's rows lie before this segment.
    int earliest;  // The time of the sequence's first row: 0 or less.
    int end;       // The time after the sequence's last row.
    int rows;      // How many rows the segment has, padding included.
    int live;      // How many of them are not padding.
    bool opens;    // Whether the sequence begins in this tile. That holds for one tile, even if the sequence is empty.
    int dilation;  // The rows from one time to the next. It is 1, unless phases.cl has thinned the segment out.
    int phase;     // Then its times begin this many rows into the sequence.
} Segment;

// An iterator over the segments of the rows [start, stop).
typedef struct {
    GLOBAL const char *bounds;
    Sequences sequences;
    i64 start, stop;
    i64 sequence;  // The next one.
    i64 used;      // Packed rows from here on are padding.
} Cursor;

// Bounds on a device may hold anything, so each is clamped as it is read.
INLINE i64 bound_at(const Cursor *cursor, i64 index, i64 most)
{
    GLOBAL const char *bounds = cursor->bounds;
    const bool is_wide = cursor->sequences.bound_bytes == 8;
    return clamp_i64(is_wide ? ((GLOBAL const i64 *)bounds)[index] : ((GLOBAL const int *)bounds)[index], 0, most);
}

INLINE bool is_packed(const Sequences sequences) { return sequences.bounds_kind == STARTS; }

INLINE Cursor cursor_of(GLOBAL const char *bounds, const Sequences sequences)
{
    Cursor cursor = {bounds, sequences, 0, 0, 0, 0};
    if (is_packed(sequences)) cursor.used = bound_at(&cursor, sequences.count, sequences.time);
    return cursor;
}

INLINE i64 first_row(const Cursor *cursor, i64 sequence)
{
    if (!is_packed(cursor->sequences)) return sequence * cursor->sequences.time;
    return sequence == 0 ? 0 : bound_at(cursor, sequence, cursor->used);
}

INLINE i64 length_of(const Cursor *cursor, i64 sequence, i64 first)
{
    const Sequences sequences = cursor->sequences;
    if (is_packed(sequences)) return max_i64(bound_at(cursor, sequence + 1, cursor->used) - first, 0);
    return sequences.bounds_kind == LENGTHS ? bound_at(cursor, sequence, sequences.time) : sequences.time;
}

// Moves to the last sequence that begins before the rows [start, stop).
INLINE Cursor seek(Cursor cursor, i64 start, i64 stop)
{
    cursor.start = start, cursor.stop = stop, cursor.sequence = 0;
    if (is_packed(cursor.sequences)) {
        for (i64 beyond = cursor.sequences.count; beyond - cursor.sequence > 1;) {
            const i64 middle = (cursor.sequence + beyond) >> 1;
            if (bound_at(&cursor, middle, cursor.used) < start) cursor.sequence = middle;
            else beyond = middle;
        }
    } else if (start > 0) {
        cursor.sequence = (u64)(start - 1) / (u64)cursor.sequences.time;
    }
    return cursor;
}

INLINE bool next_segment(Cursor *cursor, Segment *segment)
{
    const i64 sequence = cursor->sequence, count = cursor->sequences.count, time = cursor->sequences.time;
    if (sequence >= count) return false;
    const bool packed = is_packed(cursor->sequences);
    const i64 first = first_row(cursor, sequence), end = first + length_of(cursor, sequence, first);
    const i64 next = !packed ? first + time : sequence == count - 1 ? time : end;
    const i64 origin = clamp_i64(first, cursor->start, cursor->stop);
    segment->sequence = sequence;
    segment->row = packed ? origin : origin - first;
    segment->skipped = origin - cursor->start;
    segment->earliest = clamp_i64(first - origin, -FAR, 0);
    segment->end = clamp_i64(end - origin, -FAR, FAR);
    segment->rows = clamp_i64(next, origin, cursor->stop) - origin;
    segment->live = max(min(segment->end, segment->rows), 0);
    segment->opens = first == origin;
    segment->dilation = 1, segment->phase = 0;
    // Empty sequences after the last row belong to the last tile.
    const bool is_last_tile = cursor->stop == (packed ? time : count * time);
    cursor->sequence = next < cursor->stop || is_last_tile ? sequence + 1 : count;
    return true;
}

#define EACH_SEGMENT(segment, cursor) for (Segment segment; next_segment(&cursor, &segment);)

// A stack of workers sums the gradients of a long filter's taps, a few to each level. Under a context far longer than
// the sequences, most levels would add up zeros. So the workers take only the live ones, and cut their tile into parts.
typedef struct {
    int first, count;
    int parts;  // Place `part * count + level - first` of the stack takes that part for that level.
} Levels;

// The fields of the array that live_levels.cl fills. Without one, all levels are live.
enum { FIRST_LEVEL, LEVEL_COUNT };

INLINE Levels levels_of(GLOBAL const int *array, int stack)
{
    Levels levels = {0, stack, 1};
    if (array) levels.first = array[FIRST_LEVEL], levels.count = array[LEVEL_COUNT];
    levels.parts = stack / levels.count;
    return levels;
}
