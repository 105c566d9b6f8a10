#include "daemon/front/memcached/text/listing.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>

#include "daemon/front/memcached/commands/plan.h"

_Static_assert(3 * MC_MAX_KEY + 200 <= FRONT_MAX_KEY_LINE, "an escaped key and its numbers fit");

static uint64_t *lines_written(struct front_slow *slow)
{
    return (void *)slow->state;
}

static bool has_reached_limit(struct front_slow *slow)
{
    uint64_t limit = mc_request_of(slow->request)->limit;

    return limit != 0 && *lines_written(slow) == limit;
}

static uint64_t expiry_s(const struct front_outcome *found)
{
    return mc_seconds_left(found->expires_at_ms, 0);
}

/* A key with a space or a control character would break its line, or pose as another line. */
static bool is_one_word(struct bytes key)
{
    for (size_t i = 0; i < key.size; i++)
        if (key.data[i] <= ' ' || key.data[i] == 0x7f)
            return false;
    return true;
}

static int print_item(char *out, struct bytes key, const struct front_outcome *found)
{
    if (!is_one_word(key))
        return 0;
    return snprintf(out, FRONT_MAX_KEY_LINE, "ITEM %.*s [%" PRIu32 " b; %" PRIu64 " s]\r\n",
                    (int)key.size, (const char *)key.data, found->size, expiry_s(found));
}

/* Escapes a key as a part of a URI. */
static const char *escape(char out[3 * MC_MAX_KEY + 1], struct bytes key)
{
    static const char digits[] = "0123456789ABCDEF";
    char *at = out;

    for (size_t i = 0; i < key.size; i++) {
        uint8_t byte = key.data[i];

        if (byte < 0x80 && (isalnum(byte) || (byte != 0 && strchr("-._~", byte)))) {
            *at++ = (char)byte;
        } else {
            *at++ = '%';
            *at++ = digits[byte >> 4];
            *at++ = digits[byte & 15];
        }
    }
    *at = '\0';
    return out;
}

/* The store keeps no time of last access, so that is always the present, as for the meta flag l. */
static int print_details(char *out, struct bytes key, const struct front_outcome *found,
                         uint64_t now_ms)
{
    char escaped[3 * MC_MAX_KEY + 1];

    return snprintf(
        out, FRONT_MAX_KEY_LINE,
        "key=%s exp=%" PRId64 " la=%" PRIu64 " cas=%" PRIu64 " fetch=%s cls=%d size=%" PRIu32 "\n",
        escape(escaped, key), found->expires_at_ms ? (int64_t)expiry_s(found) : -1, now_ms / 1000,
        found->version, found->marks & MC_MARK_HIT ? "yes" : "no", MC_ONLY_CLASS, found->size);
}

static uint8_t *write_key(struct front_slow *slow, uint8_t *out, struct bytes key,
                          const struct front_outcome *found)
{
    if (has_reached_limit(slow))
        return NULL;
    /* kvd's own clients may store keys that no command of this protocol could name. */
    if (key.size == 0 || key.size > MC_MAX_KEY)
        return out;

    int size = mc_request_of(slow->request)->mode == MC_CACHEDUMP
                   ? print_item((char *)out, key, found)
                   : print_details((char *)out, key, found, slow->context->unix_ms);
    *lines_written(slow) += size > 0;
    return out + size;
}

static front_step list_worker;

static void leave_worker(struct front_slow *slow)
{
    if (slow->status != STATUS_OK || has_reached_limit(slow) ||
        !front_slow_go_to_next_share(slow, list_worker))
        front_slow_answer(slow);
}

static void list_worker(struct front_slow *slow)
{
    front_slow_list(slow, write_key, leave_worker);
}

void mc_listing_start(struct front_slow *slow)
{
    *lines_written(slow) = 0;
    front_slow_go(slow, 0, list_worker);
}
