#include "sequences.cl"

// The last `depth` rows of each sequence and its state together, into a contiguous `kept`.
KERNEL last_rows(GLOBAL const x_t *x, GLOBAL const state_t *state, GLOBAL kept_t *kept, GLOBAL const char *bounds,
                 Dims x_strides, Dims state_strides, Dims cut, i64 depth, i64 width)
{
    const i64 index = group_id() * GROUP + thread_id();
    const Dims shape = {{cut.at[SEQUENCES], depth, width}};
    Dims place = unravel(index, shape, 3);
    const i64 sequence = place.at[BY_SEQUENCE];
    if (sequence >= cut.at[SEQUENCES]) return;
    const Walk walk = walk_of(bounds, cut);
    const i64 first = first_row(&walk, sequence), t = length_of(&walk, sequence, first) - depth + place.at[BY_ROW];

    real value = 0;
    place.at[BY_ROW] = t + (t < 0 ? depth : is_packed(cut) ? first : 0);
    if (t >= 0) value = load(x + offset_of(place, x_strides, 3));
    else if (state) value = load(state + offset_of(place, state_strides, 3));
    store(kept + index, value);
}
