#include "client/lib/link/verbs/pairs.h"

#include <netinet/in.h>

#include "proto/base/clock.h"

/* A pause starts at a second, and doubles this often. */
enum { DOUBLINGS_IF_LIKELY = 3, DOUBLINGS_IF_UNLIKELY = 8 };

enum family { FAMILY_IPV4, FAMILY_LINK_LOCAL, FAMILY_IPV6 };

static enum family family_of(const uint8_t gid[16])
{
    struct in6_addr address;

    memcpy(&address, gid, sizeof address);
    return IN6_IS_ADDR_V4MAPPED(&address)    ? FAMILY_IPV4
           : IN6_IS_ADDR_LINKLOCAL(&address) ? FAMILY_LINK_LOCAL
                                             : FAMILY_IPV6;
}

static bool share_prefix(const uint8_t a[16], const uint8_t b[16], uint32_t bits)
{
    return memcmp(a, b, bits / 8) == 0 &&
           (bits % 8 == 0 || (a[bits / 8] ^ b[bits / 8]) >> (8 - bits % 8) == 0);
}

static enum pair_merit merit_of(const struct local_port *local, uint32_t which,
                                const struct remote_port *remote)
{
    const uint8_t *ours = local->gids[which];
    const uint8_t *theirs = remote->offered.place.gid;

    if (!local->usable || local->ethernet == (remote->offered.place.gid_type == IBV_GID_TYPE_IB))
        return PAIR_IMPOSSIBLE;
    if (!local->ethernet)
        return share_prefix(ours, theirs, 8 * SUBNET_PREFIX_SIZE) ? PAIR_SAME_SUBNET
                                                                  : PAIR_POSSIBLE;
    if (family_of(ours) != family_of(theirs))
        return PAIR_IMPOSSIBLE;
    if (family_of(ours) != FAMILY_LINK_LOCAL && local->prefix_bits[which] > 0 &&
        share_prefix(ours, theirs, local->prefix_bits[which]))
        return PAIR_SAME_SUBNET;
    return memcmp(ours, remote->source, sizeof remote->source) == 0 ? PAIR_ROUTED : PAIR_POSSIBLE;
}

static void rate_one(struct pairs *pairs, struct pair_index index)
{
    const struct local_port *local = &pairs->locals[index.local];
    struct pair *pair = pair_at(pairs, index);
    bool offered = pairs->remote_mask >> index.remote & 1;

    if (pair->merit == PAIR_MET)
        return;
    pair->merit = PAIR_IMPOSSIBLE;
    for (uint8_t i = 0; offered && i < local->gid_count; i++) {
        enum pair_merit merit = merit_of(local, i, &pairs->remotes[index.remote]);
        if (merit > pair->merit) {
            pair->merit = (uint8_t)merit;
            pair->gid = i;
        }
    }
}

uint32_t pairs_rate(struct pairs *pairs)
{
    struct pair_cover partnered = {0};
    uint32_t count = 0;

    for (uint32_t i = 0; i < pairs->local_count * PAIRS_MOST_REMOTE; i++) {
        struct pair_index index = {(uint8_t)(i / PAIRS_MOST_REMOTE), i % PAIRS_MOST_REMOTE};
        rate_one(pairs, index);
        if (pair_at(pairs, index)->merit >= PAIR_SAME_SUBNET)
            pair_cover_add(&partnered, index);
    }
    /* Two ports that each have a partner in their own subnet are most likely on two networks. */
    for (uint32_t local = 0; local < pairs->local_count; local++) {
        for (uint32_t remote = 0; remote < PAIRS_MOST_REMOTE; remote++) {
            struct pair *pair = &pairs->of[local][remote];
            if (pair->merit < PAIR_SAME_SUBNET &&
                (partnered.locals >> local & partnered.remotes >> remote & 1))
                pair->merit = PAIR_IMPOSSIBLE;
            count += pair->merit != PAIR_IMPOSSIBLE;
        }
    }
    return count;
}

/* Hosts of one kind list their ports alike, so the nth of one is most likely cabled to the nth. */
static uint32_t score_of(const struct pairs *pairs, struct pair_index index,
                         struct pair_cover cover, uint32_t favoured)
{
    uint32_t uncovered = (~cover.locals >> index.local & 1) + (~cover.remotes >> index.remote & 1);
    uint32_t remotes = (uint32_t)__builtin_popcount(pairs->remote_mask);
    uint32_t period = MAX(MIN(pairs->local_count, remotes), 1U);
    uint32_t offset = (index.local + period - index.remote % period) % period;

    if (uncovered == 0)
        return 0;
    return uncovered << 24 | (uint32_t)pairs->of[index.local][index.remote].merit << 16 |
           (period - offset) << 8 | (index.remote == favoured);
}

bool pairs_next(const struct pairs *pairs, struct pair_cover cover, uint32_t favoured,
                uint64_t now_ns, struct pair_index *next)
{
    uint32_t locals = pairs->local_count;
    uint32_t best = 0;

    for (uint32_t i = 0; locals > 0 && i < locals * PAIRS_MOST_REMOTE; i++) {
        struct pair_index index = {
            (uint8_t)((i / PAIRS_MOST_REMOTE + pairs->seed % locals) % locals),
            i % PAIRS_MOST_REMOTE};
        const struct pair *pair = &pairs->of[index.local][index.remote];
        if (pair->merit == PAIR_IMPOSSIBLE || pair->retry_ns > now_ns)
            continue;

        uint32_t score = score_of(pairs, index, cover, favoured);
        if (score > best) {
            best = score;
            *next = index;
        }
    }
    return best > 0;
}

void pairs_note_failure(struct pairs *pairs, struct pair_index index, uint64_t now_ns)
{
    struct pair *pair = pair_at(pairs, index);
    bool likely = pair->has_worked || pair->merit == PAIR_MET ||
                  (pair->merit == PAIR_SAME_SUBNET && pairs->locals[index.local].ethernet);

    /* A rail and a way on one pair fail together, which is one failure. */
    if (now_ns < pair->retry_ns)
        return;
    pair->retry_ns = now_ns + (NS_PER_S << pair->failures);
    if (pair->failures < (likely ? DOUBLINGS_IF_LIKELY : DOUBLINGS_IF_UNLIKELY))
        pair->failures++;
}

void pairs_note_success(struct pairs *pairs, struct pair_index index)
{
    struct pair *pair = pair_at(pairs, index);

    pair->has_worked = true;
    pair->failures = 0;
}
