#include "client/kvbench/draws.h"

#include "client/kvbench/key.h"

/* The loader picks among target_clones before ThreadSanitizer has started, which crashes it. */
#if defined(__x86_64__) && !defined(__clang__) && !defined(__SANITIZE_THREAD__) && __GNUC__ >= 12
#define FOR_EACH_VECTOR_WIDTH __attribute__((target_clones("arch=x86-64-v4", "avx2", "default")))
#else
#define FOR_EACH_VECTOR_WIDTH
#endif

FOR_EACH_VECTOR_WIDTH
void draws_refill(struct draws *restrict draws, uint64_t keys, const struct chooser *restrict zipf,
                  uint64_t read_below)
{
    uint64_t counter = draws->counter;

    for (size_t i = 0; i < DRAWS; i++) {
        draws->numbers[i] = random_next(&counter);
        /* Hashing once more keeps the choice of GET or PUT independent of the key. */
        draws->reads[i] = (draws->numbers[i] ^ counter) * RANDOM_STEP >> 32 < read_below;
    }
    if (zipf) {
        struct band bands[DRAWS];
        for (size_t i = 0; i < DRAWS; i++)
            bands[i] = chooser_band(zipf, draws->numbers[i]);
        for (size_t i = 0; i < DRAWS; i++)
            draws->numbers[i] = chooser_scramble(zipf, band_rank(bands[i], draws->numbers[i]));
    }
    for (size_t i = 0; i < DRAWS; i++) {
        draws->numbers[i] = random_below(draws->numbers[i], keys);
        draws->digits[i] = key_eight_digits(draws->numbers[i]);
    }
    draws->counter = counter;
}
