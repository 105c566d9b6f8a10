#include "client/kvbench/chooser.h"

#include <math.h>

#include "proto/base/bytes.h"

enum { EXACT_RANKS = 4096 };

/* Returns whether bands that grow by this share reach the last rank. Spare ones are empty. */
static bool cut_bands(struct band *bands, uint64_t keys, double growth)
{
    uint64_t first = 0;

    for (size_t i = 0; i < CHOOSER_BANDS; i++) {
        uint64_t width = MAX((uint64_t)((double)first * growth), 1);
        uint64_t count = MIN(width, keys - first);
        bands[i] = (struct band){count ? (uint32_t)first : 0, (uint32_t)count};
        first += count;
    }
    return first == keys;
}

static double band_weight(struct band band, double theta)
{
    double sum = 0;

    if (band.first < EXACT_RANKS) {
        for (uint32_t i = 1; i <= band.count; i++)
            sum += pow(band.first + i, -theta);
        return sum;
    }
    /* At ranks this high, the integral equals the sum of the weights to seven digits. */
    double from = band.first + 0.5;
    double span = log1p(band.count / from);
    double rise = 1 - theta;
    return rise == 0 ? span : pow(from, rise) * expm1(rise * span) / rise;
}

/*
 * Builds the alias table. Every cell is equally likely, so a band with less than a cell's share of
 * the weight gives the rest of its cell to a band with more.
 */
static void fill_cells(struct chooser *chooser, const struct band *bands, double *weights)
{
    bool filled[CHOOSER_BANDS] = {0};

    for (size_t round = 0; round < CHOOSER_BANDS; round++) {
        size_t light = 0;
        while (filled[light])
            light++;
        size_t heavy = light;
        for (size_t i = light; i < CHOOSER_BANDS; i++) {
            if (!filled[i] && weights[i] < weights[light])
                light = i;
            if (!filled[i] && weights[i] > weights[heavy])
                heavy = i;
        }
        chooser->bands[light][0] = bands[light];
        chooser->bands[light][1] = bands[heavy];
        chooser->thresholds[light] = (uint32_t)(fmin(fmax(weights[light], 0), 1) * UINT32_MAX);
        weights[heavy] -= 1 - weights[light];
        filled[light] = true;
    }
}

static uint64_t common_divisor(uint64_t a, uint64_t b)
{
    while (b != 0) {
        uint64_t rest = a % b;
        a = b;
        b = rest;
    }
    return a;
}

/* Steps of the golden ratio keep near ranks far apart, and a coprime step visits every key. */
static uint64_t choose_stride(uint64_t keys)
{
    uint64_t step = (uint64_t)((double)keys * 0.6180339887);

    while (common_divisor(keys, step) != 1)
        step++;
    return (uint64_t)(((__uint128_t)step << 64) / keys) + 1;
}

void chooser_init(struct chooser *chooser, uint64_t keys, double theta)
{
    struct band bands[CHOOSER_BANDS];
    double weights[CHOOSER_BANDS];
    double growth = 0.001;
    double total = 0;

    while (!cut_bands(bands, keys, growth))
        growth *= 1.01;
    for (size_t i = 0; i < CHOOSER_BANDS; i++) {
        weights[i] = band_weight(bands[i], theta);
        total += weights[i];
    }
    for (size_t i = 0; i < CHOOSER_BANDS; i++)
        weights[i] *= CHOOSER_BANDS / total;
    fill_cells(chooser, bands, weights);
    chooser->stride = choose_stride(keys);
}
