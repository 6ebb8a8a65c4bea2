// With NORMALIZES, a batch norm and INPUT_ACTIVATION are applied to x as it is loaded, so their result is never in
// memory. Backward then gives the gradient before that activation in the place of dx, and also the norm's two sums.
//
// The norm's rows follow the bias in `table`, and its sums follow those of the bias in `partials`.

#ifndef INPUT_ACTIVATION
#define INPUT_ACTIVATION identity
#define NORMALIZES 0
#endif

enum { CENTRE, GAIN, SHIFT, NORM_ROWS };
enum { GRADIENTS = TAPS + 1, PRODUCTS };
#define SUMS (TAPS + 1 + 2 * NORMALIZES)

typedef struct {
    real rows[NORM_ROWS][LANES];
    real slope;
} InputNorm;

INLINE InputNorm load_input_norm(GLOBAL const real *table, i64 channels, real slope)
{
    InputNorm norm = {{{0}}, slope};
    if (NORMALIZES) load_table(table + (TAPS + 1) * channels, channels, norm.rows, NORM_ROWS);
    return norm;
}

INLINE real normalized(const InputNorm norm, real centred, const int lane)
{
    return fma(centred, norm.rows[GAIN][lane], norm.rows[SHIFT][lane]);
}

// `mask` has a bit for each vector that lies inside the image. The others were loaded as zeros, and stay so.
INLINE void normalize_row(const InputNorm norm, uint mask, real *values, real *centred, const int columns)
{
    if (NORMALIZES) EACH(i, columns * LANES) {
        centred[i] = values[i] - norm.rows[CENTRE][i % LANES];
        if (mask >> i / VEC & 1) values[i] = INPUT_ACTIVATION(normalized(norm, centred[i], i % LANES), norm.slope);
    }
}

// From the gradients of the values that `normalize_row` gave to those before its activation.
INLINE void gate_row(const InputNorm norm, uint mask, real *gradients, const real *centred, real (*sums)[LANES],
                     const int columns)
{
#if NORMALIZES
    EACH(i, columns * LANES) {
        const real z = normalized(norm, centred[i], i % LANES);
        gradients[i] = WITH_SUFFIX(INPUT_ACTIVATION, _backward)(gradients[i], z, norm.slope);
        if (mask >> i / VEC & 1) {
            sums[GRADIENTS][i % LANES] += gradients[i];
            sums[PRODUCTS][i % LANES] += gradients[i] * centred[i];
        }
    }
#endif
}
