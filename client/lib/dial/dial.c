#include "client/lib/dial/dial.h"

#include "client/lib/dial/private.h"
#include "client/lib/link/shm/shm.h"
#include "client/lib/link/tcp/tcp.h"
#include "client/lib/link/verbs/verbs.h"
#include "client/lib/link/wait.h"
#include "proto/registry/registry.h"

#define RDMA_TRIAL_NS (3 * NS_PER_S)
/* What each host of a list gets at first. The silent ones get twice as much in each later round. */
#define FIRST_TURN_NS NS_PER_S

/* One way to the node, with its share of the time. */
struct attempt {
    struct handshake handshake;
    struct error *err;
};

/* Finishes what a link's dial began, with the status that it gave. */
static enum status shake_hands(const struct attempt *attempt, enum status status)
{
    struct handshake handshake = attempt->handshake;

    return status == STATUS_OK ? handshake_run(&handshake, attempt->err) : status;
}

static struct attempt one_of(const struct attempt *whole, uint32_t attempts_left)
{
    struct attempt part = *whole;

    part.handshake.dial = dial_part(&whole->handshake.dial, attempts_left);
    return part;
}

/* Whether another way to the node might do better. */
static bool try_another(enum status status)
{
    return status != STATUS_OK && status != STATUS_DENIED;
}

static enum status dial_rdma(const struct attempt *attempt, const struct endpoint *endpoint)
{
    enum status status = verbs_dial(endpoint, &attempt->handshake.dial,
                                    &attempt->handshake.connection->link, attempt->err);
    char text[ENDPOINT_TEXT_SIZE];

    if (status != STATUS_OK)
        error_prefix(attempt->err, "rdma://%s", endpoint_format(text, endpoint));
    return shake_hands(attempt, status);
}

static enum status dial_tls(const struct attempt *attempt, const struct endpoint *endpoint)
{
    if (!attempt->handshake.credentials->secrets.first.present)
        return FAIL(attempt->err, STATUS_DENIED,
                    "TLS needs a secret, by which the two ends know each other; name one with "
                    "--secret-file or $KVD_SECRET_FILE");
    return shake_hands(attempt, tcp_dial_tls(endpoint, &attempt->handshake.dial,
                                             &attempt->handshake.connection->link, attempt->err));
}

/* Finishes a dial over TCP. Only a client that has asked for just that does not go on with TLS. */
static enum status shake_hands_or_use_tls(const struct attempt *attempt, enum transport asked,
                                          const struct endpoint *endpoint, enum status status)
{
    attempt->handshake.connection->needs_tls = false;
    status = shake_hands(attempt, status);
    return attempt->handshake.connection->needs_tls &&
                   (asked == TRANSPORT_ANY || attempt->handshake.credentials->is_member)
               ? dial_tls(attempt, endpoint)
               : status;
}

static enum status dial_tcp(const struct attempt *attempt, enum transport asked,
                            const struct endpoint *endpoint)
{
    if (asked == TRANSPORT_TLS)
        return dial_tls(attempt, endpoint);
    return shake_hands_or_use_tls(attempt, asked, endpoint,
                                  tcp_dial(endpoint, &attempt->handshake.dial,
                                           &attempt->handshake.connection->link, attempt->err));
}

static void note_fallback(struct link *tcp, const struct error *why)
{
    memcpy(tcp->fallback, why->text, sizeof tcp->fallback);
}

/* TCP goes first, since it says at once whether a kvd is there. A host without RDMA is silent. */
static enum status dial_either(const struct attempt *attempt, const struct endpoint *endpoint)
{
    struct attempt part = one_of(attempt, 2);
    struct link *tcp;
    enum status status = tcp_dial(endpoint, &part.handshake.dial, &tcp, attempt->err);

    if (status != STATUS_OK) {
        struct error ignored;
        bool tcp_was_silent = clock_now_ns() >= part.handshake.dial.deadline_ns;
        part = *attempt;
        part.err = &ignored;
        return tcp_was_silent && dial_rdma(&part, endpoint) == STATUS_OK ? STATUS_OK : status;
    }

    part.handshake.dial.deadline_ns =
        MIN(part.handshake.dial.deadline_ns, clock_now_ns() + RDMA_TRIAL_NS);
    status = dial_rdma(&part, endpoint);
    if (!try_another(status)) {
        tcp->ops->close(tcp, false);
        return status;
    }
    struct error without_rdma = *part.err;
    attempt->handshake.connection->link = tcp;
    status = shake_hands_or_use_tls(attempt, TRANSPORT_ANY, endpoint, STATUS_OK);
    if (status == STATUS_OK)
        note_fallback(attempt->handshake.connection->link, &without_rdma);
    return status;
}

static enum status dial_endpoint(const struct attempt *attempt, enum transport transport,
                                 const struct endpoint *endpoint)
{
    if (transport == TRANSPORT_TCP || transport == TRANSPORT_TLS)
        return dial_tcp(attempt, transport, endpoint);
    return transport == TRANSPORT_RDMA ? dial_rdma(attempt, endpoint)
                                       : dial_either(attempt, endpoint);
}

static uint32_t first_host(const struct target *target, const struct address *address)
{
    for (uint32_t i = 0; i < address->host_count && target->first_host == 0; i++) {
        struct endpoint host = address_host(address, i);
        if (endpoint_equal(&host, &target->last_seen))
            return i;
    }
    return target->first_host;
}

/* The first host that answers will do. Else the error is the most telling of theirs. */
static enum status dial_list(const struct attempt *attempt, const struct target *target,
                             const struct address *address)
{
    uint32_t count = address->host_count;
    uint32_t first = first_host(target, address);
    uint32_t left = count;
    bool failed[ADDRESS_MAX_HOSTS] = {0};
    struct error err;

    attempt->err->status = STATUS_OK;
    for (uint32_t turn = 0; left > 0; turn++) {
        uint32_t index = (first + turn) % count;
        if (failed[index])
            continue;

        struct attempt part = one_of(attempt, turn < count ? count - turn : 1);
        struct endpoint host = address_host(address, index);
        uint64_t *deadline_ns = &part.handshake.dial.deadline_ns;
        if (left > 1)
            *deadline_ns = MIN(*deadline_ns, clock_now_ns() + (FIRST_TURN_NS << turn / count));
        part.err = &err;
        attempt->handshake.connection->published = host;
        if (dial_endpoint(&part, address->transport, &host) == STATUS_OK)
            return STATUS_OK;
        if (attempt->err->status == STATUS_OK ||
            (attempt->err->status == STATUS_UNAVAILABLE && err.status != STATUS_UNAVAILABLE))
            *attempt->err = err;
        failed[index] = clock_now_ns() < *deadline_ns;
        left -= failed[index];
        if (clock_now_ns() >= attempt->handshake.dial.deadline_ns)
            break;
    }
    error_prefix(attempt->err, "none of the %u hosts will do", count);
    return attempt->err->status;
}

static enum status dial_record(const struct attempt *attempt, enum transport transport,
                               struct registry *registry, const struct node_record *record)
{
    struct link **link = &attempt->handshake.connection->link;
    /* Meeting by name takes a signed record of the client's own. */
    bool by_address = credentials_are_a_users(attempt->handshake.credentials);
    bool may_meet = !by_address && (transport == TRANSPORT_ANY || transport == TRANSPORT_RDMA);
    uint32_t addresses = may_meet && transport == TRANSPORT_RDMA ? 0 : record->address_count;
    enum status status =
        FAIL(attempt->err, STATUS_UNSUPPORTED, "it does not offer %s; check its %s",
             transport == TRANSPORT_RDMA ? "RDMA" : "TCP",
             transport == TRANSPORT_RDMA ? "rdma settings" : "listen setting");

    attempt->handshake.connection->published = record->addresses[0];
    if (may_meet && record->rdma.size > 0) {
        struct attempt rdma = one_of(attempt, addresses > 0 ? 2 : 1);
        status = shake_hands(
            &rdma, verbs_dial_record(registry, record, &rdma.handshake.dial, link, rdma.err));
    }
    struct error without_rdma = *attempt->err;
    if (record->rdma.size == 0)
        error_set(&without_rdma, STATUS_UNSUPPORTED, "the node publishes no RDMA device");
    for (uint32_t i = 0; i < addresses && try_another(status); i++) {
        struct attempt tcp = one_of(attempt, addresses - i);
        attempt->handshake.connection->published = record->addresses[i];
        status = (by_address ? dial_endpoint : dial_tcp)(&tcp, transport, &record->addresses[i]);
        if (status == STATUS_OK && may_meet)
            note_fallback(*link, &without_rdma);
    }
    return status;
}

static enum status open_registry(const struct address *address,
                                 const struct credentials *credentials, struct registry **registry,
                                 struct error *err)
{
    if (registry_open(address->registries, address->registry_count, address->cluster, NULL,
                      registry, err) != STATUS_OK)
        return err->status;
    if (credentials_are_a_users(credentials))
        registry_ignore_signatures(*registry);
    else
        registry_set_secrets(*registry, &credentials->secrets);
    return STATUS_OK;
}

static enum status dial_listed(const struct attempt *attempt, const struct target *target,
                               struct registry *registry, const char *name)
{
    enum transport transport = target->address.transport;
    struct node_record record;
    enum status status = registry_read_node(registry, name, &record, attempt->err);

    if (status == STATUS_OK)
        return dial_record(attempt, transport, registry, &record);
    if (status == STATUS_UNAVAILABLE && target->last_seen.port != 0)
        return dial_endpoint(attempt, transport, &target->last_seen);
    attempt->handshake.connection->unlocated = !registry_found_nothing(registry);
    return status;
}

/* A target with no name stands for the member that first_host picks from the registry's list. */
static enum status dial_by_name(const struct attempt *attempt, const struct target *target)
{
    struct registry *registry;
    struct members members;
    char from[WIRE_NAME_SIZE];
    enum status status =
        open_registry(&target->address, attempt->handshake.credentials, &registry, attempt->err);
    if (status != STATUS_OK)
        return status;

    if (target->name[0])
        status = dial_listed(attempt, target, registry, target->name);
    else if ((status = registry_read_members(registry, &members, from, attempt->err)) == STATUS_OK)
        status = dial_listed(attempt, target, registry,
                             members.names[target->first_host % MAX(members.count, 1)]);
    registry_close(registry);
    /* A record that is not there is a node that is down, never a key that is missing. */
    if (status == STATUS_NOT_FOUND)
        status = attempt->err->status = STATUS_UNAVAILABLE;
    return status;
}

static enum status dial_address(const struct attempt *attempt, const struct target *target,
                                const struct address *address)
{
    struct link **link = &attempt->handshake.connection->link;

    if (address->transport == TRANSPORT_SHM)
        return shake_hands(attempt,
                           shm_dial(address->path, &attempt->handshake.dial, link, attempt->err));
    if (address->host_count > 1)
        return dial_list(attempt, target, address);
    if (!address->endpoint.host[0])
        return FAIL(attempt->err, STATUS_UNAVAILABLE,
                    "it has no address for other hosts; check its listen and advertise settings");
    return dial_endpoint(attempt, address->transport, &address->endpoint);
}

enum status dial_read_members(const struct address *address, const struct credentials *credentials,
                              struct members *members, struct error *err)
{
    struct registry *registry;
    char from[WIRE_NAME_SIZE];

    /* The list places the keys, so a user takes it only from a node that has proved itself. */
    if (credentials_are_a_users(credentials))
        return FAIL(err, STATUS_NOT_FOUND, "a user cannot check the registry's records");
    enum status status = open_registry(address, credentials, &registry, err);
    if (status != STATUS_OK)
        return status;

    status = registry_read_members(registry, members, from, err);
    registry_close(registry);
    return status;
}

enum status dial_now(struct environment *environment, const struct target *target,
                     const struct credentials *credentials, uint64_t deadline_ns, int cancel_fd,
                     struct dialed *connection, struct error *err)
{
    const struct address *address = &target->address;
    struct attempt attempt = {
        handshake_for(environment, target, credentials, deadline_ns, cancel_fd, connection), err};

    connection->link = NULL;
    connection->unlocated = false;
    connection->published = target->last_seen;
    if (environment)
        return shake_hands(&attempt,
                           environment->dial(environment, target, &connection->link, err));

    struct attempt first = one_of(&attempt, target->has_fallback ? 2 : 1);
    enum status status =
        address->cluster[0] ? dial_by_name(&first, target) : dial_address(&first, target, address);
    if (!target->has_fallback || !try_another(status))
        return status;
    connection->unlocated = false;
    return dial_address(&attempt, target, &target->fallback);
}
