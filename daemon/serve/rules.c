#include "daemon/serve/rules.h"

#include "daemon/base/log.h"
#include "daemon/bulk/carry.h"
#include "daemon/bulk/holds.h"
#include "daemon/serve/deferral.h"
#include "proto/base/text.h"
#include "proto/wire/cluster.h"
#include "proto/wire/inquiry.h"

const uint8_t rule_needs[OP_CODE_MASK + 1] = {
    [OP_GET] = NEEDS_OWN_KEY,
    [OP_STAT] = NEEDS_OWN_KEY,
    [OP_PUT] = NEEDS_OWN_KEY | NEEDS_TO_WRITE,
    [OP_DELETE] = NEEDS_OWN_KEY | NEEDS_TO_WRITE,
    [OP_TOUCH] = NEEDS_OWN_KEY | NEEDS_TO_WRITE,
    [OP_INCR] = NEEDS_OWN_KEY | NEEDS_TO_WRITE,
    [OP_SCAN] = NEEDS_SOME_KEYS,
    [OP_SAMPLE] = NEEDS_SOME_KEYS,
    [OP_CLEAR] = NEEDS_SOME_KEYS | NEEDS_TO_WRITE,
    [OP_RESERVE] = NEEDS_TO_WRITE, /* the put that commits it has the key */
    /* A hold is filled only by a get or a reserve that was allowed. */
    [OP_MOVE] = NEEDS_NOTHING,
    [OP_RELEASE] = NEEDS_NOTHING,
    /* These two leave out what is not the user's to see. */
    [OP_STATS] = NEEDS_NOTHING,
    [OP_SESSIONS] = NEEDS_NOTHING,
    [OP_PING] = NEEDS_NOTHING,
    [OP_MAP] = NEEDS_NOTHING,
    [OP_EPOCH] = NEEDS_NOTHING,
    [OP_WATCH_MARK] = NEEDS_NOTHING,
    [OP_END_RUN] = NEEDS_NOTHING,
};

bool rule_allows(const struct rule *rule, uint32_t code, struct bytes key)
{
    uint8_t needs = rule_needs[code];
    bool agrees = memcmp(key.data, rule->prefix, MIN(key.size, rule->prefix_size)) == 0;

    if (rule->read_only && (needs & NEEDS_TO_WRITE))
        return false;
    if (needs & NEEDS_OWN_KEY)
        return agrees && key.size >= rule->prefix_size;
    return needs & NEEDS_SOME_KEYS ? agrees : needs != 0;
}

bool rule_shows_counter(const struct rule *rule, const struct counter_row *row)
{
    static const char *const starts[] = {"cluster_", "slots_",  "etcd_",        "registry_",
                                         "workers",  "uptime_", "memory_limit", "evicts_when_full"};

    for (size_t i = 0; i < COUNT_OF(starts); i++) {
        if (strncmp(row->name, starts[i], strlen(starts[i])) == 0)
            return true;
    }
    return !rule_hides_keys(rule);
}

void rule_hide_counters(const struct rule *rule, struct counters *counters)
{
    for (const struct counter_row *row = counter_table; row < counter_table + counter_count;
         row++) {
        if (!rule_shows_counter(rule, row))
            memset((char *)counters + row->offset, 0, sizeof(uint64_t));
    }
}

enum status rule_deny(struct lane_private *lane, const struct wire_op *op)
{
    char key[128];

    /* The rule may have changed while the operation waited, so it may have begun. */
    if (op->options & OP_HOLD)
        holds_release(&lane->base.holder, op->hold);
    carry_drop(&lane->base.holder);
    lane->cleared = 0;

    counter_add(&lane->tally->denials, 1);
    counter_add(&lane->worker->base.counters.ops_denied, 1);
    /* Logging takes a lock, so a lane that keeps being denied does it ever less often. */
    if (__builtin_popcountll(++lane->denials) == 1)
        log_warning("denied the user \"%s\" at %s an operation%s%s%s", lane->user->name,
                    lane->base.session->peer, op->key.size > 0 ? " on \"" : "",
                    text_escape(key, sizeof key, op->key.data, op->key.size),
                    op->key.size > 0 ? "\"" : "");
    return STATUS_DENIED;
}
