#include "daemon/cluster/desk.h"

#include "proto/base/clock.h"

/* Several primaries go by one figure, and may each overshoot their share a little. */
enum { MEMORY_MARGIN_SHARE = 32, MOST_MEMORY_MARGIN = 1 << 30 };

/* A change takes room in the journal, and up to twice in the reserve. */
enum { DISK_BYTES_PER_BYTE = 3 };

void desk_measure(const struct desk *desk, struct standing *own)
{
    const struct server *server = desk->server;
    uint64_t margin = MIN(server->config.memory / MEMORY_MARGIN_SHARE, (size_t)MOST_MEMORY_MARGIN);
    uint64_t memory = pool_available(server->pool) + server->config.gpu_memory;
    uint64_t all = server->config.memory + server->config.gpu_memory;
    uint64_t disk = 0;
    bool is_full = false;

    for (uint32_t i = 0; i < server->config.workers; i++) {
        const struct counters *counters = &server->workers[i]->counters;

        memory -= MIN(memory, counter_read(&counters->gpu_used));
        disk += counter_read(&counters->storage_available);
        is_full |= counter_read(&counters->storage_full) != 0;
    }
    own->memory_used = all - MIN(all, memory);
    own->memory_room = memory - MIN(memory, margin);
    own->disk_room = !desk->has_disk ? UINT64_MAX : is_full ? 0 : disk / DISK_BYTES_PER_BYTE;
    /* A cache's copy makes room by itself, or goes without the key. */
    if (counter_read(&server->workers[0]->counters.evicts_when_full))
        own->memory_room = own->disk_room = UINT64_MAX;
}

static enum status give_page(struct desk *desk, const struct wire_op *op, struct encoder *payload,
                             struct wire_reply *reply)
{
    pthread_mutex_lock(&desk->lock);
    struct bytes map = desk->map;
    size_t offset = MIN(op->number, map.size);

    reply->version = atomic_load(&desk->base.epoch);
    if (map.size > 0 && reply->version > op->if_version)
        encode_bytes(payload, map.data + offset, MIN(map.size - offset, payload->capacity));
    pthread_mutex_unlock(&desk->lock);

    reply->fields = REPLY_VERSION | REPLY_SIZE;
    reply->size = (uint32_t)map.size;
    reply->payload = encoded(payload);
    return map.size > 0 ? STATUS_OK : STATUS_UNAVAILABLE;
}

/*
 * This node cannot fetch a newer map from a member that its own map lacks. A node that is starting
 * must hear of that map all the same, or it would join an old one that etcd has been restored to.
 */
static uint32_t epoch_to_tell(struct desk *desk, const struct heartbeat *request)
{
    uint32_t epoch = atomic_load(&desk->base.epoch);
    uint64_t now_ns = desk->server->config.lease_ns();

    if (request->member == HEARTBEAT_NO_MEMBER)
        return now_ns < desk->named_ns + desk->lease_ms * NS_PER_MS ? MAX(epoch, desk->named_epoch)
                                                                    : epoch;
    if (request->epoch > epoch) {
        desk->named_epoch = request->epoch;
        desk->named_ns = now_ns;
    }
    return epoch;
}

/* Returns whether the visitor has a newer map. */
static bool greet(struct desk *desk, const struct heartbeat *request, struct heartbeat *answer)
{
    *answer = (struct heartbeat){.cluster_id = desk->cluster_id,
                                 .incarnation = desk->incarnation,
                                 .member = desk->self,
                                 .epoch = atomic_load(&desk->base.epoch),
                                 .healthy = desk->is_healthy,
                                 .lease_ms = desk->lease_ms};
    /* The first map that this node gets may be an old one, from an etcd that was restored. */
    if (desk->cluster_id == 0 && request->epoch > desk->newest_epoch) {
        desk->newest_epoch = request->epoch;
        desk->newest_at = request->member;
        desk->newest_cluster_id = request->cluster_id;
    }
    if (request->cluster_id != desk->cluster_id)
        return false;
    if (request->member < desk->member_count) {
        struct visitor *visitor = &desk->visitors[request->member];

        answer->grants = desk->self != HEARTBEAT_NO_MEMBER && desk->is_healthy &&
                         visitor->incarnation == request->incarnation &&
                         !member_has(&desk->refused, request->member);
        if (answer->grants)
            visitor->granted_ns = desk->server->config.lease_ns();
    }

    bool has_news = request->epoch > MAX(answer->epoch, desk->newest_epoch);
    answer->epoch = epoch_to_tell(desk, request);
    if (!has_news)
        return false;
    desk->newest_epoch = request->epoch;
    desk->newest_at = request->member;
    return true;
}

static enum status answer_heartbeat(struct desk *desk, const struct wire_op *op,
                                    struct encoder *payload, struct wire_reply *reply)
{
    struct heartbeat request;
    struct heartbeat answer;
    struct report report;
    struct standing own;

    if (!heartbeat_decode(op->value, &request))
        return STATUS_INVALID;
    pthread_mutex_lock(&desk->lock);
    bool has_news = greet(desk, &request, &answer);
    pthread_mutex_unlock(&desk->lock);
    if (has_news)
        loop_wake(desk->agent);

    exchange_read(desk->exchange, &report);
    answer.emptied_epoch = report.emptied_epoch;
    if (request.member < MOST_MEMBERS && !member_has(&report.doubted, request.member))
        answer.doubts_epoch = report.epoch;
    desk_measure(desk, &own);
    answer.memory_room = own.memory_room;
    answer.disk_room = own.disk_room;
    answer.memory_used = own.memory_used;
    heartbeat_encode(payload, &answer);
    reply->payload = encoded(payload);
    return STATUS_OK;
}

static bool has_asker(const struct desk *desk)
{
    return desk->amendment.id != 0 && !desk->is_collected &&
           desk->server->config.now_ns() < desk->asked_ns + AMENDMENT_PATIENCE_MS * NS_PER_MS;
}

static enum status take_amendment(struct desk *desk, const struct wire_op *op,
                                  struct encoder *payload, struct wire_reply *reply)
{
    struct error verdict = {STATUS_PENDING, "the node is busy with another client's change"};
    struct amendment amendment;

    if (!amendment_decode(op->value, &amendment))
        return STATUS_INVALID;
    pthread_mutex_lock(&desk->lock);
    if (amendment.id != desk->amendment.id && !has_asker(desk)) {
        desk->amendment = amendment;
        desk->verdict = (struct error){STATUS_PENDING, "the node has yet to join the cluster"};
    }
    if (amendment.id == desk->amendment.id) {
        verdict = desk->verdict;
        desk->asked_ns = desk->server->config.now_ns();
        desk->is_collected = verdict.status != STATUS_PENDING;
    }
    pthread_mutex_unlock(&desk->lock);
    loop_wake(desk->agent);

    verdict_encode(payload, &verdict);
    reply->payload = encoded(payload);
    return STATUS_OK;
}

bool desk_read_amendment(struct desk *desk, struct amendment *amendment)
{
    pthread_mutex_lock(&desk->lock);
    bool waits = desk->verdict.status == STATUS_PENDING && has_asker(desk);

    if (waits)
        *amendment = desk->amendment;
    pthread_mutex_unlock(&desk->lock);
    return waits;
}

void desk_give_verdict(struct desk *desk, uint64_t id, const struct error *verdict)
{
    pthread_mutex_lock(&desk->lock);
    if (id == desk->amendment.id)
        desk->verdict = *verdict;
    pthread_mutex_unlock(&desk->lock);
}

static enum status answer(struct server_desk *base, const struct wire_op *op,
                          struct encoder *payload, struct wire_reply *reply)
{
    struct desk *desk = CONTAINER_OF(base, struct desk, base);

    if (op->code == OP_MAP)
        return give_page(desk, op, payload, reply);
    return (op->code == OP_AMEND ? take_amendment : answer_heartbeat)(desk, op, payload, reply);
}

void desk_open(struct desk *desk)
{
    uint64_t now_ns = desk->server->config.lease_ns();

    pthread_mutex_init(&desk->lock, NULL);
    desk->base.answer = answer;
    desk->self = HEARTBEAT_NO_MEMBER;
    desk->is_healthy = true;
    for (uint32_t i = 0; i < MOST_MEMBERS; i++)
        desk->visitors[i] = (struct visitor){.granted_ns = now_ns, .granted_earlier_ns = now_ns};
    desk->server->desk = &desk->base;
}

void desk_close(struct desk *desk)
{
    desk->server->desk = NULL;
    pthread_mutex_destroy(&desk->lock);
}

void desk_set_map(struct desk *desk, const struct slot_map *map, struct bytes bytes, uint32_t self)
{
    uint64_t now_ns = desk->server->config.lease_ns();

    pthread_mutex_lock(&desk->lock);
    if (desk->cluster_id == 0 && desk->newest_cluster_id != map->cluster_id)
        desk->newest_epoch = 0;
    desk->cluster_id = map->cluster_id;
    desk->map = bytes;
    desk->member_count = map->member_count;
    desk->lease_ms = map->lease_ms;
    desk->self = self;
    atomic_store(&desk->base.epoch, map->epoch);
    for (uint32_t i = 0; i < map->member_count; i++) {
        struct visitor *visitor = &desk->visitors[i];

        /* The new one has a lease's time to be heard from. */
        if (visitor->incarnation != map->members[i].incarnation)
            *visitor = (struct visitor){map->members[i].incarnation, now_ns, visitor->granted_ns};
    }
    pthread_mutex_unlock(&desk->lock);
}

void desk_set_health(struct desk *desk, bool is_healthy)
{
    pthread_mutex_lock(&desk->lock);
    desk->is_healthy = is_healthy;
    pthread_mutex_unlock(&desk->lock);
}

bool desk_refuse(struct desk *desk, member_set members, uint64_t granted_by_ns)
{
    bool may = true;

    pthread_mutex_lock(&desk->lock);
    EACH_MEMBER (member, members)
        may &= desk->visitors[member].granted_ns <= granted_by_ns;
    if (may)
        desk->refused = members;
    pthread_mutex_unlock(&desk->lock);
    return may;
}

uint32_t desk_read(struct desk *desk, struct visitor visitors[MOST_MEMBERS], uint32_t *at)
{
    pthread_mutex_lock(&desk->lock);
    uint32_t newest = desk->newest_epoch;

    *at = desk->newest_at;
    desk->newest_epoch = 0;
    memcpy(visitors, desk->visitors, desk->member_count * sizeof *visitors);
    pthread_mutex_unlock(&desk->lock);
    return newest;
}
