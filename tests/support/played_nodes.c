#include "tests/support/played_nodes.h"

#include <stdio.h>
#include <stdlib.h>

#include "proto/wire/cluster.h"
#include "proto/wire/listing.h"

/* Small, so that every map takes several. */
enum { MAP_PAGE = 100 };

struct played_lane {
    void *memory;
    struct packer replies; /* writes straight into the client's ring */
    uint32_t published;
    uint64_t epoch;
};

struct played_link {
    struct link link;
    struct played_world *world;
    struct played_node *node;
    uint32_t session;
    bool broken;
    bool forgotten;
    uint32_t answer_count;
    struct control answers[PLAYED_WORKERS];
    uint8_t buffer[WIRE_MAX_CONTROL];
    struct played_lane lanes[PLAYED_WORKERS];
};

static struct played_link *played_of(struct link *link)
{
    return CONTAINER_OF(link, struct played_link, link);
}

static struct control answer_to(const struct played_link *played, const struct control *message)
{
    const struct played_node *node = played->node;
    struct members members = node->managed ? (struct members){0} : node->members;
    struct error err;

    if (node->managed)
        members_add(&members, node->name, &err);
    if (message->type == CONTROL_HELLO)
        return (struct control){.type = CONTROL_CHALLENGE,
                                .challenge = {.version = WIRE_VERSION,
                                              .features = node->managed ? FEATURE_MANAGED : 0}};
    if (message->type == CONTROL_OPEN_LANE)
        return (struct control){
            .type = CONTROL_LANE,
            .lane = {.worker = message->open_lane.worker, .request_slots = 16, .reply_slots = 32}};
    return (struct control){.type = CONTROL_WELCOME,
                            .welcome = {.session = played->session,
                                        .workers = PLAYED_WORKERS,
                                        .frame_size = WIRE_MAX_FRAME,
                                        .park_us = 1000,
                                        .max_key = WIRE_MAX_KEY,
                                        .max_value = WIRE_MAX_VALUE,
                                        .node = (uint32_t)members_find(&members, node->name),
                                        .cluster = "played",
                                        .members = members}};
}

static enum status send_control(struct link *link, struct bytes bytes, struct error *err)
{
    struct played_link *played = played_of(link);
    struct control message;

    if (!control_decode(bytes, &message) || played->answer_count == COUNT_OF(played->answers))
        return FAIL(err, STATUS_PROTOCOL, "the library sent a wrong control message");
    played->answers[played->answer_count++] = answer_to(played, &message);
    return STATUS_OK;
}

static enum status receive_control(struct link *link, struct bytes *message, struct error *err)
{
    struct played_link *played = played_of(link);

    (void)err;
    if (played->answer_count == 0 || played->node->silent || played->forgotten)
        return STATUS_AGAIN;
    *message = control_encode(played->buffer, &played->answers[--played->answer_count]);
    return STATUS_OK;
}

static enum status open_lane(struct link *link, const struct lane_grant *grant,
                             const uint32_t *done, struct rings *rings, struct error *err)
{
    struct played_lane *lane = &played_of(link)->lanes[grant->worker];

    (void)done;
    if (!(lane->memory = rings_allocate(rings)))
        return FAIL(err, STATUS_NO_MEMORY, "no memory for a lane");
    packer_init(&lane->replies, &rings->replies, played_of(link)->session, grant->worker, false);
    return STATUS_OK;
}

static struct wire_reply page_of_map(struct played_node *node, const struct wire_op *op)
{
    static uint8_t bytes[SLOT_MAP_MOST_BYTES];

    if (!node->map)
        return (struct wire_reply){.status = STATUS_UNAVAILABLE};
    size_t size = slot_map_encode(node->map, bytes);
    size_t at = MIN(op->number, size);
    struct wire_reply reply = {
        .fields = REPLY_VERSION | REPLY_SIZE, .version = node->map->epoch, .size = (uint32_t)size};
    if (node->map->epoch > op->if_version)
        reply.payload = bytes_of(bytes + at, MIN(size - at, (size_t)MAP_PAGE));
    bytes[size - 1] ^= node->damages_map;
    if (node->next_map)
        node->map = node->next_map;
    node->next_map = NULL;
    return reply;
}

static bool leads_slot(const struct played_node *node, const struct played_lane *lane,
                       uint32_t number)
{
    const struct slot *slot = &node->map->slots[number];

    return slot->term <= lane->epoch &&
           strcmp(node->map->members[slot_primary(slot)].name, node->name) == 0;
}

static bool leads(const struct played_node *node, const struct played_lane *lane, struct bytes key)
{
    return node->map && leads_slot(node, lane, slot_map_slot_of(node->map, placement_hash(key)));
}

/* Appends the first key from the cursor on, and returns the next cursor. */
static uint64_t next_key(const struct played_link *played, uint32_t worker,
                         const struct listing_head *head, uint64_t cursor, struct encoder *out)
{
    const char *next = NULL;
    uint64_t next_place = UINT64_MAX;

    for (uint32_t i = 0; i < played->world->key_count; i++) {
        struct bytes key = bytes_of(played->world->keys[i], strlen(played->world->keys[i]));
        uint64_t hash = placement_hash(key);
        uint64_t place = listing_place(key, head->seed);
        if (placement_worker(hash, PLAYED_WORKERS) == worker && place >= cursor &&
            place < next_place &&
            slot_set_has(&head->slots, slot_map_slot_of(played->node->map, hash))) {
            next = played->world->keys[i];
            next_place = place;
        }
    }
    if (next)
        encode_text(out, next);
    return next_place + 1;
}

static struct wire_reply list_slots(const struct played_link *played, uint32_t worker,
                                    const struct wire_op *op)
{
    static uint8_t bytes[WIRE_MAX_INLINE];
    const struct played_node *node = played->node;
    const struct played_lane *lane = &played->lanes[worker];
    struct listing_head head = {.seed = (uint64_t)node->name[0] << 8 | node->restarts,
                                .workers = PLAYED_WORKERS,
                                .epoch = node->map->epoch,
                                .has_holes = node->has_holes && !(op->options & OP_OF_BACKUPS)};
    struct encoder out = {.data = bytes, .capacity = sizeof bytes};
    struct wire_reply reply = {.status = STATUS_WRONG_OWNER, .fields = REPLY_NUMBER};

    listing_slots_decode(&(struct decoder){.rest = op->value}, &head.slots);
    for (uint32_t i = 0; i < node->map->slot_count; i++) {
        if (op->options & OP_OF_BACKUPS ? node->map->slots[i].term > lane->epoch
                                        : !leads_slot(node, lane, i))
            slot_set_put(&head.slots, i, false);
        if (slot_set_has(&head.slots, i))
            reply.status = STATUS_OK;
    }
    listing_head_encode(&out, &head);
    if (op->code == OP_SCAN)
        reply.number = next_key(played, worker, &head, op->number, &out);
    reply.payload = encoded(&out);
    return reply;
}

static void answer_as_managed(struct played_link *played, uint32_t worker, const struct wire_op *op,
                              struct wire_reply *reply)
{
    struct played_node *node = played->node;
    struct played_lane *lane = &played->lanes[worker];
    enum status status = STATUS_OK;

    if (op->code == OP_MAP)
        *reply = page_of_map(node, op);
    else if (op->code == OP_EPOCH && (status = node->epoch_refusal) == STATUS_OK)
        lane->epoch = op->number;
    else if (op->code == OP_SCAN || op->code == OP_CLEAR)
        *reply = list_slots(played, worker, op);
    else if (op->code <= OP_INCR)
        status = leads(node, lane, op->key) ? node->refusal : STATUS_WRONG_OWNER;
    if (status != STATUS_OK)
        *reply = (struct wire_reply){.status = status};
}

static void send_frame(struct link *link, uint32_t worker, struct bytes frame)
{
    struct played_link *played = played_of(link);
    struct played_node *node = played->node;
    struct packer *replies = &played->lanes[worker].replies;
    struct frame_header header = frame_read_header(frame.data);
    struct wire_op op;

    packer_take_ack(replies, header.ack, played->lanes[worker].published);
    packer_reserve(replies, 0, header.seq);
    for (size_t at = FRAME_HEADER_SIZE; at < frame.size;) {
        at += op_decode(bytes_of(frame.data + at, frame.size - at), &op);
        bool held = op.code == OP_GET && (op.options & OP_HOLD);
        struct wire_reply reply = {.fields = REPLY_VERSION | REPLY_NUMBER |
                                             (held ? REPLY_HELD | REPLY_SIZE : 0),
                                   .version = (uint64_t)(node - played->world->nodes),
                                   .number = op.number,
                                   .size = PLAYED_LARGE};
        if (node->managed)
            answer_as_managed(played, worker, &op, &reply);
        if (node->op_count < PLAYED_MOST_OPS && op.code != OP_MAP) {
            op.key = op.value = (struct bytes){0};
            node->ops[node->op_count].code = op.code;
            node->ops[node->op_count].status = reply.status;
            node->ops[node->op_count].request = op;
            node->ops[node->op_count++].worker = (uint8_t)worker;
        }
        if (op.code != OP_MOVE && op.code != OP_RELEASE)
            packer_append_reply(replies, &reply, header.seq);
    }
    packer_seal(replies, header.seq);
}

static void send_nudge(struct link *link, const struct frame_header *nudge)
{
    (void)link;
    (void)nudge;
}

static enum status flush(struct link *link, struct error *err)
{
    (void)link;
    (void)err;
    return STATUS_OK;
}

static enum status receive(struct link *link, bool thorough, struct error *err)
{
    struct played_link *played = played_of(link);

    (void)thorough;
    if (played->node->down || played->broken)
        return FAIL(err, STATUS_UNAVAILABLE, "the connection was lost");
    for (struct played_lane *lane = played->lanes; lane < played->lanes + PLAYED_WORKERS; lane++)
        while (!played->node->silent && !played->forgotten &&
               lane->published != lane->replies.sealed)
            packer_publish(&lane->replies, ++lane->published);
    return STATUS_OK;
}

static enum status share(struct link *link, const struct region *region, struct share *shared,
                         struct error *err)
{
    shared->address = region->address;
    return flush(link, err);
}

static enum status unshare(struct link *link, struct share *shared)
{
    (void)shared;
    return flush(link, NULL);
}

static void close_link(struct link *link, bool forked)
{
    struct played_link *played = played_of(link);

    (void)forked;
    if (played->node->link == played)
        played->node->link = NULL;
    for (int i = 0; i < PLAYED_WORKERS; i++)
        free(played->lanes[i].memory);
    free(played);
}

static const struct link_ops ops = {.transport = TRANSPORT_TCP,
                                    .send_control = send_control,
                                    .receive_control = receive_control,
                                    .open_lane = open_lane,
                                    .send_frame = send_frame,
                                    .send_nudge = send_nudge,
                                    .flush = flush,
                                    .receive = receive,
                                    .share = share,
                                    .unshare = unshare,
                                    .close = close_link};

static struct played_world *world_of(struct environment *environment)
{
    return CONTAINER_OF(environment, struct played_world, environment);
}

static enum status dial(struct environment *environment, const struct target *target,
                        struct link **link, struct error *err)
{
    const char *name = target->name[0] ? target->name : target->address.endpoint.host;
    struct played_node *node = &world_of(environment)->nodes[name[0] - 'a'];

    node->dials++;
    if (node->down)
        return FAIL(err, STATUS_UNAVAILABLE, "nothing listens");
    node->link = calloc(1, sizeof *node->link);
    node->link->link = (struct link){.ops = &ops, .fd = -1, .reply_bytes = WIRE_MAX_REPLY_RING};
    snprintf(node->link->link.address, sizeof node->link->link.address, "tcp://%s", name);
    node->link->world = world_of(environment);
    node->link->node = node;
    node->link->session = node->dials;
    *link = &node->link->link;
    return STATUS_OK;
}

static uint64_t read_clock(struct environment *environment)
{
    return world_of(environment)->now_ns;
}

static bool fill(struct environment *environment, void *out, size_t size)
{
    (void)environment;
    memset(out, 1, size);
    return true;
}

static void pass_time(struct environment *environment, uint64_t until_ns)
{
    struct played_world *world = world_of(environment);

    world->waits++;
    world->now_ns = MAX(world->now_ns, MIN(until_ns, world->now_ns + NS_PER_MS));
}

void played_node_forget_link(struct played_node *node)
{
    node->link->forgotten = true;
}

void played_node_restart(struct played_node *node, const char *members)
{
    struct error err;

    if (node->link)
        node->link->broken = true;
    node->restarts++;
    node->down = !strstr(members, node->name);
    node->members = (struct members){0};
    for (; *members; members++)
        members_add(&node->members, (char[]){*members, '\0'}, &err);
}

void played_world_init(struct played_world *world, const char *members)
{
    *world = (struct played_world){.environment = {read_clock, fill, pass_time, dial},
                                   .now_ns = NS_PER_S,
                                   .nodes = {{.name = "a"}, {.name = "b"}, {.name = "c"}}};
    for (int i = 0; i < PLAYED_NODES; i++)
        played_node_restart(&world->nodes[i], members);
}

void played_world_manage(struct played_world *world, const struct slot_map *map)
{
    for (int i = 0; i < PLAYED_NODES; i++) {
        world->nodes[i].managed = true;
        world->nodes[i].map = map;
    }
}
