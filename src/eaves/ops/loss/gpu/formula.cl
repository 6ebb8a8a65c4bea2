// What every kernel of the losses shares: their arguments, where a row lies, and how far a logit lies below its row's
// maximum. cpu/formula.py is the counterpart of the arithmetic.
#include "../../common/exp_sum.cl"

// The axes that count rows, of which there are OUTER: their shape, and each array's strides.
typedef struct {
    Dims shape, x, target, result, dx, dy, dentropy;
} RowAxes;

typedef struct {
    i64 rows, classes;
    i64 x_step, dx_step;  // The strides along the classes.
    i64 offset, ignore_index;
    i64 parts, part_length;  // A long row is cut into parts of this many classes.
    i64 fields;              // How many statistics each row has.
} Sizes;

// See `Scalars` in problem.py.
typedef struct {
    real scale, softcap, rate, saturation, confidence, label_smoothing, z_loss, sign;
} Scalars;

// The fields of a row's statistics, which lie `rows` apart. See `Statistics` in problem.py.
enum { MAXIMUM, LOG_SUM, MASS, EXTRA };

// No term is left this far below the maximum. Raising a gap to it keeps `gap * exp(gap)` from becoming NaN.
#define LOWEST_GAP REAL(-2000)

typedef struct {
    Dims position;
    i64 result;  // Its offset in the results and the statistics.
    i64 target;  // It counts from this shard's first class, and may be anything.
    bool exists, is_ignored;
} Row;

INLINE Row row_at(const Dims position, bool exists, GLOBAL const target_t *targets, const RowAxes axes,
                  const Sizes sizes)
{
    const int spare = TARGET_IS_SIGNED ? 64 - 8 * sizeof(target_t) : 0;
    const u64 bits = exists ? targets[offset_of(position, axes.target, OUTER)].bits : 0;
    const i64 target = (i64)(bits << spare) >> spare;
    const Row row = {position, offset_of(position, axes.result, OUTER), (i64)((u64)target - sizes.offset), exists,
                     !exists || target == sizes.ignore_index};
    return row;
}

INLINE Row nth_row(i64 index, GLOBAL const target_t *targets, const RowAxes axes, const Sizes sizes)
{
    return row_at(unravel(index, axes.shape, OUTER), index < sizes.rows, targets, axes, sizes);
}

INLINE bool holds_target(const Row row, const Sizes sizes)
{
    return !row.is_ignored && (u64)row.target < (u64)sizes.classes;
}

INLINE real weight_of(GLOBAL const weight_t *weight, i64 index) { return WEIGHTED ? load(weight + index) : 1; }

// The point from which the logits of a row are measured.
//
// Under a soft cap, the difference of two tanh would lose the digits that a dominant target's loss consists of. With
// d = rate * (x - maximum), it is also height * expm1(d) / (falling + rising * exp(d)), in which nothing cancels.
typedef struct {
    real shift;
    real rising, falling;  // The sigmoid of rate * maximum, and of its negative.
    real height;
} Origin;

INLINE Origin origin_at(real maximum, const Scalars scalars)
{
    Origin origin = {shift_below(maximum), 0, 0, 0};
    if (!CAPPED) return origin;
    origin.shift = fmin(origin.shift, scalars.saturation);
    const real power = quick_exp(-fabs(origin.shift * scalars.rate)), larger = quick_reciprocal(1 + power);
    origin.rising = origin.shift < 0 ? power * larger : larger;
    origin.falling = origin.shift < 0 ? larger : power * larger;
    origin.height = 2 * scalars.softcap * origin.rising * origin.falling;
    return origin;
}

// exp(d) - 1 for d <= 0, given exp(d). The error of exp(d) reaches a gap times half the cap, so only a LARGE_CAP needs
// the series.
INLINE real quick_expm1(real d, real power)
{
    if (REAL_IS_DOUBLE) return expm1(d);
    if (!LARGE_CAP) return power - 1;
    // Choosing among the operands, and not the results, keeps the compiler from making a branch of this.
    const bool is_small = d > -0.5f;
    const real small = is_small ? d : 0;
    real series = 1.0f / 40320;
    series = fma(series, small, REAL(1.0f / 5040)), series = fma(series, small, REAL(1.0f / 720));
    series = fma(series, small, REAL(1.0f / 120)), series = fma(series, small, REAL(1.0f / 24));
    series = fma(series, small, REAL(1.0f / 6)), series = fma(series, small, REAL(0.5f));
    return fma(series, small * small, is_small ? d : power - 1);
}

typedef struct {
    real gap;    // z less the origin's z.
    real slope;  // The derivative of z by scale * x.
} Logit;

INLINE Logit logit_below(const Origin origin, real x, const Scalars scalars)
{
    Logit logit = {(x - origin.shift) * scalars.scale, 1};
    if (!CAPPED) return logit;
    const real d = (fmin(x, scalars.saturation) - origin.shift) * scalars.rate, power = quick_exp(d);
    const real reciprocal = quick_reciprocal(fma(origin.rising, power, origin.falling));
    // The addend brings back a mask or a NaN.
    logit.gap = fma(origin.height * reciprocal, quick_expm1(d, power), x > -INFINITY ? 0 : x);
    logit.slope = 4 * (origin.falling * reciprocal) * (origin.rising * power * reciprocal);
    return logit;
}

INLINE real gap_below(const Origin origin, real x, const Scalars scalars)
{
    return logit_below(origin, x, scalars).gap;
}
