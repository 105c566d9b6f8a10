/* Which rail carries each move. The client decides, since only it knows where its memory lies. */
#include "client/lib/link/verbs/private.h"

static struct host_device *device_of(const struct verbs_link *link, uint32_t rail)
{
    return link->rails.items[rail].trial.ports.device;
}

/* The local ports that lead to the server, as far as is known. */
static uint32_t promising_ports(const struct pairs *pairs)
{
    uint32_t ports = 0;

    for (uint32_t local = 0; local < pairs->local_count; local++) {
        for (uint32_t remote = 0; remote < PAIRS_MOST_REMOTE; remote++) {
            const struct pair *pair = &pairs->of[local][remote];
            if (pair->merit >= PAIR_ROUTED && pair->failures == 0)
                ports |= 1U << local;
        }
    }
    return ports;
}

static void prepare(struct link *base, struct exposed *memory)
{
    struct verbs_link *link = verbs_link_of(base);
    uint32_t ports = promising_ports(&link->pairs);
    uint32_t distances[PAIRS_MOST_LOCAL];
    struct error ignored; /* the first move finds the same, and stages */
    uint32_t key;

    link->rails.wanted = true;
    client_rails_tend(link, clock_now_ns());
    if (memory->region.gpu) {
        EACH_BIT (i, ports)
            distances[i] = host_device_distance(link->pairs.locals[i].device, memory->region.gpu);
        ports = pcie_choose(distances, ports, link->gpu_direct);
    }
    EACH_BIT (i, ports)
        registration_get(memory, link->pairs.locals[i].device, REGISTRATION_WANTED, &key, &ignored);
}

/* Those nearest to the caller's GPU, and of them, those nearest to the server's. */
static uint32_t nearest(struct verbs_link *link, uint32_t usable, struct gpu *gpu)
{
    uint32_t distances[VERBS_MOST_RAILS];
    uint32_t near_theirs = 0;

    if (gpu) {
        EACH_BIT (i, usable)
            distances[i] = host_device_distance(device_of(link, i), gpu);
        usable = pcie_choose(distances, usable, link->gpu_direct);
    }
    EACH_BIT (i, link->rails.server_uses_gpu ? usable : 0) {
        uint8_t remote = link->rails.items[i].trial.ports.index.remote;
        near_theirs |= (uint32_t)link->pairs.remotes[remote].offered.near_gpu << i;
    }
    return near_theirs ? near_theirs : usable;
}

/* Rails that are equally loaded take turns. A slow or dead one keeps its load, and gets no more. */
static uint32_t least_loaded(const struct client_rails *rails, uint32_t among, uint32_t last)
{
    uint64_t least = UINT64_MAX;
    uint32_t best = 0;

    EACH_BIT (i, among) {
        uint64_t load =
            rails->items[i].bytes * VERBS_MOST_RAILS + (i - last - 1) % VERBS_MOST_RAILS;
        if (load < least) {
            least = load;
            best = i;
        }
    }
    return best;
}

static enum status choose_ready(struct verbs_link *link, struct exposed *memory,
                                enum registration_need need, struct rail_choice *choice,
                                struct error *err)
{
    uint32_t usable = link->rails.ready;
    enum status status = STATUS_OK;
    uint32_t key;

    for (uint32_t among; (among = nearest(link, usable, memory->region.gpu)) != 0;) {
        choice->rail = least_loaded(&link->rails, among, link->rails.turns[choice->to_client]);
        status = registration_get(memory, device_of(link, choice->rail), need, &key, err);
        if (status == STATUS_OK) {
            uint8_t port = link->rails.items[choice->rail].trial.ports.index.remote;
            choice->name = link->link.reroutes ? rail_name(port, choice->rail) : 0;
            return STATUS_OK;
        }
        usable &= ~(1U << choice->rail);
    }
    return status != STATUS_OK ? status
                               : FAIL(err, STATUS_UNSUPPORTED, "no NIC is near enough to the GPU");
}

static enum status choose(struct link *base, struct exposed *memory, struct rail_choice *choice,
                          struct error *err)
{
    struct verbs_link *link = verbs_link_of(base);

    if (link->rails.ready == 0)
        return client_rails_await(link, err);
    enum status status = choose_ready(link, memory, REGISTRATION_NEEDED, choice, err);
    return status != STATUS_OK && memory->is_last_resort
               ? choose_ready(link, memory, REGISTRATION_VITAL, choice, err)
               : status;
}

static bool find_key(struct link *base, struct exposed *memory, const struct rail_choice *choice,
                     uint32_t *key)
{
    struct error ignored;

    return registration_get(memory, device_of(verbs_link_of(base), choice->rail),
                            REGISTRATION_NEEDED, key, &ignored) == STATUS_OK;
}

static void depart(struct link *base, const struct rail_choice *choice, uint32_t size)
{
    struct client_rails *rails = &verbs_link_of(base)->rails;

    rails->turns[choice->to_client] = choice->rail;
    rails->items[choice->rail].moves++;
    rails->items[choice->rail].bytes += size;
}

static void arrive(struct link *base, const struct rail_choice *choice, uint32_t size,
                   const struct wire_reply *reply)
{
    struct verbs_link *link = verbs_link_of(base);
    struct client_rail *rail = &link->rails.items[choice->rail];

    rail->moves--;
    rail->bytes -= size;
    if (reply->status == STATUS_OK)
        link->rails.server_uses_gpu = reply->fields & REPLY_SIZE;
    if (reply->status == STATUS_UNAVAILABLE)
        base->counters.reroutes += rail->trial.state != TRIAL_IDLE;
    /* No READ has closed such a move, so its WRITEs could still land if the rail stayed open. */
    if (reply->status == STATUS_UNAVAILABLE || reply->status == STATUS_TRANSFER_FAILED)
        client_rails_lose(link, rail);
}

const struct rail_ops verbs_rail_ops = {prepare, choose, find_key, depart, arrive};
