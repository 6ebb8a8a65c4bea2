// Which rows a thread of columns.cl takes. Each lane of a vector has one row.
//
// Usually the lanes are adjacent, which needs aligned planes. With SPREAD they lie a tile's threads apart. The thread
// then moves single elements, beside those of its neighbours, and still works out its place once for all its lanes.

#define LANE_STEP (SPREAD ? SPREAD : 1)

typedef struct {
    i64 row;  // That of the first lane.
    int lanes;
} OwnRows;

// A tile has `across` threads, and with SPREAD it ends where a line of so many adjacent rows does.
INLINE OwnRows own_rows(uint tile, int member, const int across, i64 line, i64 rows)
{
    const uint tiles = (line + across * VEC - 1) / (across * VEC), lines = SPREAD ? tile / tiles : 0;
    const i64 first = (i64)(tile - lines * tiles) * (across * VEC) + member * (SPREAD ? 1 : VEC);
    const int spread_lanes = ((int)clamp_i64(line - first, 0, across * VEC) + across - 1) / across;
    const OwnRows own = {lines * line + first, SPREAD ? spread_lanes : first < rows ? VEC : 0};
    return own;
}

#define fetch_rows(p, lanes) (SPREAD ? read_spaced(TYPE_OF(p), p, 0, lanes, 0, SPREAD) : fetch(p))
#define store_rows(p, lanes, vec) \
    (SPREAD ? write_spaced(TYPE_OF(p), p, pack(p, vec), 0, lanes, SPREAD) : store_vec(p, vec))
