/* Decides what store_step() does, and which partition makes room when the pool runs out. */
#include "daemon/store/private.h"

enum {
    /* A step's budget grows with the writes since the last one, so that upkeep keeps up. */
    STEP_LEAST_COST = 64,
    STEP_MOST_COST = 256,
    COST_PER_APPEND = 4,
    GROW_BUCKETS = 16,
    GROW_COST = 128,
    FAVOUR_STEPS = 32,
    LOW_BLOCKS_PER_PARTITION = 2,
    HURRIED_MOST_BLOCKS = 8
};

bool upkeep_pool_is_low(const struct store *store)
{
    return arena_available(&store->pool->arenas[TIER_HOST]) <
           (uint64_t)store->pool->config.partitions * LOW_BLOCKS_PER_PARTITION;
}

/* A slower index is better than a refused write, but not better than an eviction. */
static enum urge last_urge(const struct store *store)
{
    return store->hot.evict ? URGE_NOW : URGE_LAST;
}

/*
 * One more than the blocks that it could free. It is 0 exactly when make_room() has nothing to do
 * for a write that waits, apart from expiry and what the arena counts as leaving.
 */
static uint64_t own_offer(const struct store *store, enum tier tier)
{
    if (tier == TIER_DEVICE)
        return evict_offer(store, tier);
    uint64_t garbage = store->victim || cleaner_has_work(store, URGE_NOW) ? store->garbage + 1 : 0;
    uint64_t holes = tail_can_pack(store, URGE_NOW) ? store->tails[tier].holes.units : 0;
    uint64_t bytes = garbage + holes * TAIL_PAGE_SIZE +
                     index_excess_blocks(store, last_urge(store)) * BLOCK_SIZE_BYTES;

    return evict_offer(store, tier) + bytes / BLOCK_SIZE_BYTES + (bytes > 0);
}

void upkeep_note_change(struct store *store)
{
    store->busy = true;
    store->offer_is_stale = false;
    if (store->pool->config.partitions == 1)
        return;
    for (enum tier tier = 0; tier < TIERS; tier++)
        peer_publish(&store->peer->offer[tier], own_offer(store, tier));
    peer_publish(&store->peer->expiry_ms, expiry_due_ms(store, URGE_NOW));
}

struct prospect upkeep_prospect(const struct store *store)
{
    struct prospect prospect = {.expiry_ms = NO_TIME};

    for (uint32_t i = 0; i < store->pool->config.partitions; i++) {
        struct peer *peer = &store->pool->peers[i];
        bool own = peer == store->peer;
        uint64_t expiry_ms = own ? expiry_due_ms(store, URGE_NOW) : atomic_load(&peer->expiry_ms);
        uint64_t offer = own ? own_offer(store, TIER_HOST) : atomic_load(&peer->offer[TIER_HOST]);

        prospect.expiry_ms = MIN(prospect.expiry_ms, expiry_ms);
        prospect.blocks += offer - (offer > 0);
    }
    return prospect;
}

/* Returns false if the donor is this partition, which needs no asking. */
static bool ask(struct store *store, enum tier tier, uint32_t donor)
{
    const struct pool_config *config = &store->pool->config;

    if (donor == store->config.partition)
        return false;
    _Atomic uint32_t *asked = &store->pool->peers[donor].asked;
    if (!(atomic_load(asked) & 1U << tier) && atomic_fetch_or(asked, 1U << tier) == 0 &&
        config->wake)
        config->wake(config->context, donor);
    return true;
}

/* Asks the partition with most to give, unless this one has nearly as much. */
static bool ask_richer_peer(struct store *store, enum tier tier, uint64_t own)
{
    const struct pool_config *config = &store->pool->config;
    uint64_t best = own + own / 16;
    uint32_t donor = store->config.partition;

    for (uint32_t i = 0; i < config->partitions; i++) {
        struct peer *peer = &store->pool->peers[i];
        /* Expiry turns into an offer, so it is read first. */
        bool expiring = tier == TIER_HOST && atomic_load(&peer->expiry_ms) <= store->hot.now_ms;
        uint64_t offer = atomic_load(&peer->offer[tier]);

        /* Less than a block of garbage frees nothing, and a busy peer always has some. */
        if (offer == 1 && !store->hot.evict)
            offer = 0;
        offer = MAX(offer, (uint64_t)expiring);
        if (peer != store->peer && offer > best) {
            best = offer;
            donor = i;
        }
    }
    return ask(store, tier, donor);
}

/*
 * Large values that can gather no more give up what they have. And evicting to the disk tier can
 * pin the very room that uploads had left for keys, until the disk has written it.
 */
static bool a_block_is_coming(const struct store *store, enum tier tier)
{
    return atomic_load(&store->pool->arenas[tier].gatherers) > 0 ||
           (store->disk && tier == TIER_HOST && store->disk->frees_soon(store->disk));
}

enum status upkeep_want_room(struct store *store, enum tier tier, uint32_t blocks)
{
    extent_free_retired(store);

    uint64_t own = own_offer(store, tier);
    store->hurried = blocks <= HURRIED_MOST_BLOCKS;
    struct turn turn =
        store->hot.evict ? order_next(store, tier, store->hurried) : (struct turn){0};
    bool asked = turn.exists ? ask(store, tier, turn.partition) : ask_richer_peer(store, tier, own);

    store->busy = true;
    if (tier == TIER_HOST && expiry_due_ms(store, URGE_NOW) <= store->hot.now_ms)
        own++;
    /* Cleaning loses nothing, so it need not be left to the other one as eviction is. */
    if (own > 0 && !(asked && store->hot.evict))
        store->wanted |= 1U << tier;
    if (own > 0 || asked || arena_leaving(&store->pool->arenas[tier]) > 0)
        return STATUS_AGAIN;
    if (store->hot.evict && blocks == 1 && a_block_is_coming(store, tier))
        return STATUS_AGAIN;
    /* A peer may have freed its last just before its offer was read. */
    return arena_available(&store->pool->arenas[tier]) >= blocks ? STATUS_AGAIN : STATUS_FULL;
}

/* One batch of the cheapest way to free memory. Returns its cost, or 0 if there is no way. */
static uint32_t make_room(struct store *store, enum tier tier, enum urge urge)
{
    if (!list_is_empty(&store->dead_run_lists))
        return extent_free_step(store);
    if (store->victim)
        return cleaner_step(store);
    if (expiry_due_ms(store, urge) <= store->hot.now_ms)
        return expiry_step(store);
    if (tier == TIER_HOST) {
        if (index_excess_blocks(store, urge) > 0)
            return index_shrink_step(store);
        if (cleaner_has_work(store, urge))
            return cleaner_step(store);
        if (tail_can_pack(store, urge))
            return tail_pack_step(store);
        if (urge == URGE_NOW && index_excess_blocks(store, last_urge(store)) > 0)
            return index_shrink_step(store);
    }
    if (urge == URGE_IDLE || evict_offer(store, tier) == 0)
        return 0;
    struct turn turn = order_next(store, tier, urge == URGE_NOW && store->hurried);
    if (!turn.exists) /* only a write that waits is worth a broken lease */
        return urge == URGE_SOON && leases_exist(&store->leases) ? 0
                                                                 : evict_step(store, tier, turn);
    if (turn.partition == store->config.partition)
        return evict_step(store, tier, turn);
    /* A write that waits asks for itself when it tries again. */
    if (urge == URGE_SOON)
        ask(store, tier, turn.partition);
    return 0;
}

/* Works for a peer until a block comes free. The peer asks again if it needs more. */
static uint32_t do_favour(struct store *store, enum tier tier)
{
    const struct arena *arena = &store->pool->arenas[tier];
    uint64_t before = arena_available(arena);
    uint32_t cost = make_room(store, tier, URGE_NOW);

    store->favours[tier]--;
    if (cost == 0 || arena_available(arena) > before)
        store->favours[tier] = 0;
    return cost;
}

static uint32_t do_most_urgent(struct store *store)
{
    /* The disk tier's room depends on this, and so in turn may all other room. */
    uint32_t cost = UNLIKELY(store->disk) && stub_has_work(store) ? stub_step(store) : 0;

    for (enum tier tier = 0; tier < TIERS && cost == 0; tier++) {
        if (store->wanted & 1U << tier)
            cost = make_room(store, tier, URGE_NOW);
        if (cost == 0 && store->favours[tier] > 0)
            cost = do_favour(store, tier);
    }
    if (cost == 0 && store->hungry) {
        cost = upkeep_pool_is_low(store) ? make_room(store, TIER_HOST, URGE_SOON) : 0;
        store->hungry = cost > 0;
    }
    if (cost == 0 && index_wants_growth(store) && index_grow(store, GROW_BUCKETS))
        cost = GROW_COST;
    return cost > 0 ? cost : make_room(store, TIER_HOST, URGE_IDLE);
}

static void take_requests(struct store *store)
{
    uint32_t asked = atomic_exchange(&store->peer->asked, 0);

    for (enum tier tier = 0; tier < TIERS; tier++) {
        if (asked & 1U << tier)
            store->favours[tier] = FAVOUR_STEPS;
    }
}

static uint64_t next_timer_ms(const struct store *store)
{
    uint64_t next_ms = expiry_due_ms(store, URGE_IDLE);

    if (store->retired || (store->disk && stub_has_work(store)))
        next_ms = MIN(next_ms, store->hot.now_ms + 1);
    if (leases_exist(&store->leases))
        next_ms = MIN(next_ms, store->leases.next_tick_ms);
    /* The end of a rest changes the offer. */
    if (store->eviction.retry_ms > store->hot.now_ms)
        next_ms = MIN(next_ms, store->eviction.retry_ms);
    if (store->packing.retry_ms > store->hot.now_ms)
        next_ms = MIN(next_ms, store->packing.retry_ms);
    for (enum tier tier = 0; tier < TIERS; tier++) {
        if (store->claims[tier].target > 0)
            next_ms = MIN(next_ms, store->claims[tier].lapses_ms);
    }
    return next_ms;
}

void upkeep_end_waits(struct store *store)
{
    store->eviction.retry_ms = 0;
    store->packing.retry_ms = 0;
    store->crowded_until_ms = 0;
    for (enum tier tier = 0; tier < TIERS; tier++)
        reserve_drop_claim(store, tier);
    upkeep_note_change(store);
}

/* Expired records count once a pass has made garbage of them. */
static uint64_t reclaimable_bytes(const struct store *store)
{
    uint64_t holes = store->tails[TIER_HOST].holes.units * TAIL_PAGE_SIZE;
    uint64_t blocks = store->garbage / BLOCK_SIZE_BYTES + holes / BLOCK_SIZE_BYTES +
                      index_excess_blocks(store, last_urge(store)) +
                      store->claims[TIER_HOST].blocks;

    return blocks * BLOCK_SIZE_BYTES;
}

static __attribute__((noinline)) bool work(struct store *store)
{
    uint64_t budget = MIN(STEP_LEAST_COST + store->appends * COST_PER_APPEND, STEP_MOST_COST);
    uint32_t cost = 1;

    lease_pass_time(store);
    store->retires = false;
    if (store->retired_ms != store->hot.now_ms)
        extent_free_retired(store);
    for (enum tier tier = 0; tier < TIERS; tier++) {
        if (store->claims[tier].lapses_ms <= store->hot.now_ms)
            reserve_drop_claim(store, tier);
    }
    for (uint64_t spent = 0; cost > 0 && spent < budget; spent += cost)
        cost = do_most_urgent(store);
    store->appends = 0;
    store->wanted = 0;
    upkeep_note_change(store);
    order_publish(store);
    peer_publish(&store->peer->reclaimable, reclaimable_bytes(store));
    store->timer_ms = next_timer_ms(store);
    store->busy = cost > 0;
    return store->busy;
}

bool store_step(struct store *store)
{
    if (UNLIKELY(atomic_load_explicit(&store->peer->asked, memory_order_relaxed)))
        take_requests(store);
    else if (!store->busy && store->hot.now_ms < store->timer_ms)
        return false;
    return work(store);
}

uint64_t store_next_step_ms(const struct store *store)
{
    return store->busy ? store->hot.now_ms : store->timer_ms;
}
