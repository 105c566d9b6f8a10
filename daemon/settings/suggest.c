/* Finds the setting that a misspelt name stands for. A wrong guess misleads, so it is strict. */
#include <ctype.h>

#include "daemon/settings/table.h"

enum {
    MAX_COMPARED = 64,
    LETTERS_FOR_A_SLIP = 4, /* a name may have one slip for this many letters */
    WRONG_GROUP_COST = 2
};

/* Case does not matter, and neither does which mark parts the words. */
static bool is_same_letter(char typed, char letter)
{
    return tolower((uint8_t)typed) == letter || (strchr("._-", typed) && strchr("._", letter));
}

/* Counts the letters that are missing, extra or wrong, and the pairs that are swapped. */
static size_t count_slips(const char *typed, const char *name)
{
    size_t rows = strnlen(typed, MAX_COMPARED);
    size_t columns = strnlen(name, MAX_COMPARED);
    int slips[MAX_COMPARED + 1][MAX_COMPARED + 1]; /* between each pair of prefixes */

    for (size_t i = 0; i <= rows; i++) {
        for (size_t j = 0; j <= columns; j++) {
            if (i == 0 || j == 0) {
                slips[i][j] = (int)(i + j);
                continue;
            }
            int least = MIN(slips[i - 1][j], slips[i][j - 1]) + 1;
            least = MIN(least, slips[i - 1][j - 1] + !is_same_letter(typed[i - 1], name[j - 1]));
            if (i > 1 && j > 1 && is_same_letter(typed[i - 1], name[j - 2]) &&
                is_same_letter(typed[i - 2], name[j - 1]))
                least = MIN(least, slips[i - 2][j - 2] + 1);
            slips[i][j] = least;
        }
    }
    return (size_t)slips[rows][columns];
}

static const char *last_part(const char *name)
{
    const char *dot = strrchr(name, '.');

    return dot ? dot + 1 : name;
}

/*
 * Returns SIZE_MAX if the names are not close. Beyond one slip their last parts decide, because
 * all the names of a group look alike, and a right name may stand in the wrong group or in none.
 */
static size_t distance_to(const char *typed, const char *name)
{
    size_t in_whole = count_slips(typed, name);
    size_t in_last_part = count_slips(last_part(typed), last_part(name));

    if (in_whole > 1 && in_last_part > strlen(last_part(name)) / LETTERS_FOR_A_SLIP)
        return SIZE_MAX;
    return MIN(in_whole, in_last_part + WRONG_GROUP_COST);
}

const struct setting *setting_suggest(const char *typed)
{
    const struct setting *nearest = setting_in_group(typed);
    size_t least = nearest ? 0 : SIZE_MAX;

    for (const struct setting *row = setting_table; row < setting_table + SETTING_COUNT; row++) {
        size_t distance = distance_to(typed, row->name);

        if (distance < least) {
            least = distance;
            nearest = row;
        }
    }
    return nearest;
}
