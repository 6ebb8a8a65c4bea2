// The gradient of a row, which is element-wise once forward's statistics are known. cpu/backward.py is the counterpart.
//
//     dx = slope * (exp(gap) * (level + tilt * gap) - (at the target) hit - (under label smoothing) spread * weight)
#include "formula.cl"

typedef struct {
    Origin origin;
    real level, tilt, hit, spread;
    real masked;  // The gradient of a masked class: 0, unless the whole row is NaN.
    bool is_ignored;
} Gradient;

INLINE Gradient gradient_of(const Row row, GLOBAL const weight_t *weight, GLOBAL const real *statistics,
                            GLOBAL const dy_t *dy, GLOBAL const dentropy_t *dentropy, const RowAxes axes,
                            const Sizes sizes, const Scalars scalars)
{
    Gradient gradient = {{0, 0, 0, 0}, 0, 0, 0, 0, 0, row.is_ignored};
    if (!row.exists) return gradient;
    const real divisor = REDUCES ? statistics[sizes.fields * sizes.rows] : 1;
    statistics += row.result;
    const real log_sum = statistics[LOG_SUM * sizes.rows];
    const real mass = sizes.fields > 2 ? statistics[MASS * sizes.rows] : 1;
    const real extra = SMOOTHS || ENTROPY ? statistics[EXTRA * sizes.rows] : 0;
    const real factor = scalars.sign * scalars.scale * load(dy + offset_of(row.position, axes.dy, OUTER)) / divisor;
    const real tilt = ENTROPY ? -scalars.scale * load(dentropy + offset_of(row.position, axes.dentropy, OUTER)) : 0;

    // Dividing by the sum here, and not inside the exponential, spares each gap a rounding.
    const real reciprocal = exp(-log_sum);
    gradient.origin = origin_at(statistics[MAXIMUM * sizes.rows], scalars);
    gradient.level = (factor * mass + (ENTROPY ? tilt * (extra - log_sum) : 0)) * reciprocal;
    gradient.tilt = tilt * reciprocal;
    gradient.hit = factor * scalars.confidence * (holds_target(row, sizes) ? weight_of(weight, row.target) : 1);
    gradient.spread = factor * extra;
    gradient.masked = row.is_ignored ? 0 : log_sum - log_sum;
    return gradient;
}

INLINE real gradient_at(const Gradient gradient, real x, bool is_target, real weight, const Scalars scalars)
{
    const Logit logit = logit_below(gradient.origin, x, scalars);
    const real root = quick_exp_of_half(logit.gap);
    const real level = ENTROPY ? fma(gradient.tilt, fmax(logit.gap, LOWEST_GAP), gradient.level) : gradient.level;
    const real label = (is_target ? gradient.hit : 0) + (SMOOTHS ? gradient.spread * weight : 0);
    const real dx = fma(level * root, root, -label) * logit.slope;
    return (gradient.is_ignored | (x == -INFINITY)) ? gradient.masked : dx;
}
