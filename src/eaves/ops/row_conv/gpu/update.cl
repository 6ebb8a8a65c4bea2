// A decoding step: filters the new rows of each sample after those in its slot of the state, and shifts them in.
// Neighbouring threads take neighbouring channels. Only one touches a channel of a slot, so that is safe in place.

#include "../../common/activations.cl"
#include "pointers.cl"

typedef struct {
    i64 batch, time, width, context;
    i64 slots, length;  // The state has `length` rows in each slot.
    i64 across;         // This many blocks cover the channels.
} Sizes;

// A slot outside the state becomes -1.
INLINE i64 slot_of(GLOBAL const slots_t *slots, i64 sample, const Sizes sizes)
{
    if (sample >= sizes.batch) return -1;
    const i64 slot = slots ? load_integer(slots + sample) : sample;
    return slot >= 0 && slot < sizes.slots ? slot : -1;
}

#ifdef LENGTH
// One new row, and a state of a few rows that is no ring. A thread takes its channel of ITEMS samples, and holds their
// states in registers. Those come as vectors of VEC rows, where a channel's rows lie side by side.
KERNEL update_one_row(GLOBAL const x_t *x, GLOBAL state_t *state, GLOBAL const weight_t *weight,
                      GLOBAL const bias_t *bias, GLOBAL y_t *y, GLOBAL const slots_t *slots,
                      Strides x_strides, Strides state_strides, Strides weight_strides, Strides bias_strides,
                      Strides y_strides, Sizes sizes, real slope)
{
    const uint group = (uint)block_id() / (uint)sizes.across;
    const i64 first = (i64)group * ITEMS, channel = (block_id() - group * sizes.across) * BLOCK_SIZE + thread_id();
    if (channel >= sizes.width) return;
    const int count = min_i64(sizes.batch - first, ITEMS);
    ADVANCE(x, first * x_strides.sequence + channel * x_strides.channel);
    ADVANCE(y, first * y_strides.sequence + channel * y_strides.channel);
    ADVANCE(state, (SLOTTED ? 0 : first) * state_strides.sequence + channel * state_strides.channel);

    const Raw zeros = {{0}};
    GLOBAL state_t *own[ITEMS];
    bool has_slot[ITEMS];
    EACH(item, ITEMS) {
        const i64 slot = SLOTTED ? slot_of(slots, first + item, sizes) : item;
        own[item] = state + slot * state_strides.sequence, has_slot[item] = SLOTTED ? slot >= 0 : item < count;
    }
    Raw held[ITEMS][LENGTH / VEC];
    x_t newest[ITEMS];
    EACH(item, ITEMS) {
        EACH(i, LENGTH / VEC) held[item][i] = has_slot[item] ? fetch(own[item] + i * VEC * state_strides.row) : zeros;
        newest[item].bits = has_slot[item] ? x->bits : 0;
        ADVANCE(x, x_strides.sequence);
    }
    real weights[TAPS];
    EACH(tap, TAPS) weights[tap] = load(parameter_at(weight, tap, channel));
    const real initial = bias ? load(parameter_at(bias, 0, channel)) : 0;

    EACH(item, ITEMS) {
        real rows[LENGTH + 1], z = initial;
        EACH(i, LENGTH) rows[i] = unpack(state, held[item][i / VEC]).at[i % VEC];
        rows[LENGTH] = load(newest + item);
        EACH(tap, TAPS) z = fma(weights[tap], rows[LENGTH + 1 - TAPS + tap], z);
        EACH(i, LENGTH / VEC) {
            Vec shifted;
            EACH_LANE(lane) shifted.at[lane] = rows[i * VEC + lane + 1];
            const Raw packed = pack(state, shifted);
            if (has_slot[item]) put(own[item] + i * VEC * state_strides.row, packed);
        }
        const real result = has_slot[item] ? activate(z, slope) : 0;
        if (item < count) store(y, result);
        ADVANCE(y, y_strides.sequence);
    }
}
#endif

// Any number of rows, and any state. With `positions` that is a ring, whose oldest row lies at the position.
KERNEL update(GLOBAL const x_t *RESTRICT x, GLOBAL state_t *RESTRICT state, GLOBAL const weight_t *weight,
              GLOBAL const bias_t *bias, GLOBAL y_t *RESTRICT y, GLOBAL const slots_t *RESTRICT slots,
              GLOBAL const positions_t *positions, Strides x_strides, Strides state_strides, Strides weight_strides,
              Strides bias_strides, Strides y_strides, Sizes sizes, real slope)
{
    const i64 sample = (uint)block_id() / (uint)sizes.across, length = sizes.length, time = sizes.time;
    const i64 channel = (block_id() - sample * sizes.across) * BLOCK_SIZE + thread_id();
    if (channel >= sizes.width) return;
    const i64 slot = slot_of(slots, sample, sizes);
    if (slot < 0) {
        ROLLED for (i64 t = 0; t < time; t++) store(element_at(y, sample, t, channel), 0);
        return;
    }
    const i64 oldest = positions ? (load_integer(positions + sample) % length + length) % length : 0;
    const real initial = bias ? load(parameter_at(bias, 0, channel)) : 0;

    ROLLED for (i64 t = 0; t < time; t++) {
        real z = initial, run = 0;
        for (i64 tap = 0; tap < sizes.context; tap++) {
            const i64 source = t + tap + 1 - sizes.context, place = oldest + source + (oldest + source < 0) * length;
            const real value = source < 0 ? load(element_at(state, slot, place, channel))
                                          : load(element_at(x, sample, source, channel));
            run = fma(load(parameter_at(weight, tap, channel)), value, run);
            if (tap % 128 == 127) z += run, run = 0;  // Short runs keep the rounding of a long sum small.
        }
        store(element_at(y, sample, t, channel), activate(z + run, slope));
    }

    if (!positions) for (i64 row = 0; row + time < length; row++)
        *element_at(state, slot, row, channel) = *element_at(state, slot, row + time, channel);
    const i64 first = max_i64(time - length, 0);
    i64 place = positions ? (oldest + first) % length : length - time + first;
    for (i64 t = first; t < time; t++, place = place + 1 == length ? 0 : place + 1)
        store(element_at(state, slot, place, channel), load(element_at(x, sample, t, channel)));
}
