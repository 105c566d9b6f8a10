#include "client/lib/handle.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include "client/lib/node.h"
#include "client/lib/progress.h"
#include "proto/base/text.h"
#include "proto/base/version.h"

#define AS_CHECK(name, number, text) _Static_assert(KVD_##name == (number), "statuses must agree");
STATUSES(AS_CHECK)
#undef AS_CHECK

#define LONGEST_TIMEOUT_MS (UINT64_C(365) * 24 * 3600 * 1000)

unsigned handle_generation;

static void note_fork(void)
{
    handle_generation++;
}

static void watch_for_forks(void)
{
    pthread_atfork(NULL, NULL, note_fork);
}

struct error *handle_last_error(void)
{
    static _Thread_local struct error last;

    return &last;
}

const char *kvd_last_error(void)
{
    return handle_last_error()->text;
}

const char *kvd_strerror(kvd_status status)
{
    return status_text((enum status)status);
}

const char *kvd_version(void)
{
    return KVD_VERSION;
}

void handle_copy_sized(void *to, size_t to_size, const void *from, size_t from_size)
{
    size_t size = MIN(to_size, from_size);

    if (size > sizeof size)
        memcpy((char *)to + sizeof size, (const char *)from + sizeof size, size - sizeof size);
}

enum status handle_take_options(void *to, size_t to_size, const void *given, struct error *err)
{
    enum { MOST_SIZE = 4096 };
    size_t size = given ? *(const size_t *)given : sizeof size;

    if (size < sizeof size || size > MOST_SIZE)
        return FAIL(err, STATUS_INVALID, "set the options' size to their sizeof");
    for (size_t at = to_size; at < size; at++) {
        if (((const uint8_t *)given)[at] != 0)
            return FAIL(err, STATUS_UNSUPPORTED,
                        "an option is newer than this libkvd (" KVD_VERSION "); upgrade it");
    }
    handle_copy_sized(to, to_size, given, size);
    return STATUS_OK;
}

static const char *given_or_environment(const char *given, const char *name)
{
    const char *value = given ? given : secure_getenv(name);

    return value && value[0] ? value : NULL;
}

static enum status take_options(kvd_client *client, const kvd_options *given, struct error *err)
{
    struct credentials *credentials = &client->credentials;
    kvd_options options = {0};

    if (handle_take_options(&options, sizeof options, given, err) != STATUS_OK)
        return err->status;
    client->timeout_ns =
        NS_PER_MS *
        (options.timeout_ms ? MIN(options.timeout_ms, LONGEST_TIMEOUT_MS) : KVD_DEFAULT_TIMEOUT_MS);

    const char *device = given_or_environment(options.rdma_device, "KVD_RDMA_DEVICE");
    if (device && strlen(device) >= sizeof credentials->rdma_device)
        return FAIL(err, STATUS_INVALID, "\"%s\" is not an RDMA device; see ibv_devices",
                    ESCAPED(device));
    snprintf(credentials->rdma_device, sizeof credentials->rdma_device, "%s", device ? device : "");

    if (options.secret)
        return secret_from_bytes(&credentials->secret,
                                 bytes_of(options.secret, options.secret_size), err);
    const char *file = given_or_environment(options.secret_file, "KVD_SECRET_FILE");
    return file ? secret_from_file(&credentials->secret, file, err) : STATUS_OK;
}

static enum status open_descriptors(kvd_client *client, struct error *err)
{
    if (client->environment)
        return STATUS_OK;
    client->epoll_fd = epoll_create1(EPOLL_CLOEXEC);
    client->timer_fd = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK);
    if (client->epoll_fd < 0 || client->timer_fd < 0 ||
        epoll_ctl(client->epoll_fd, EPOLL_CTL_ADD, client->timer_fd,
                  &(struct epoll_event){.events = EPOLLIN}) != 0)
        return FAIL(err, STATUS_SYSTEM, "cannot make a descriptor: %m; raise ulimit -n");
    return STATUS_OK;
}

static enum status open_nodes(kvd_client *client, const struct address *registry, struct error *err)
{
    client->nodes = calloc(client->members.count, sizeof *client->nodes);
    if (!client->nodes)
        return FAIL(err, STATUS_NO_MEMORY, "out of memory for a handle");
    client->node_count = client->members.count;
    for (uint32_t i = 0; i < client->node_count; i++) {
        struct node *node = &client->nodes[i];
        node_init(node, client, i);
        node->target.address = *registry;
        memcpy(node->target.name, client->members.names[i], WIRE_NAME_SIZE);
    }
    return STATUS_OK;
}

/* Succeeds as soon as any member answers. Else the error is the most telling of theirs. */
static enum status connect_by_name(kvd_client *client, const struct address *address,
                                   struct error *err)
{
    enum status status = dial_read_members(address, &client->credentials, &client->members, err);
    if (status == STATUS_OK)
        status = open_nodes(client, address, err);
    if (status != STATUS_OK)
        return status;

    memcpy(client->cluster, address->cluster, WIRE_NAME_SIZE);
    for (uint32_t i = 0; i < client->node_count; i++)
        node_dial(&client->nodes[i]);
    for (bool dialling = true; dialling;) {
        dialling = false;
        for (uint32_t i = 0; i < client->node_count; i++) {
            if (client->nodes[i].link)
                return STATUS_OK;
            dialling |= client->nodes[i].dialer != NULL;
        }
        if (dialling)
            progress_sleep(client, NEVER);
    }
    for (uint32_t i = 0; i < client->node_count; i++)
        if (i == 0 || err->status == STATUS_UNAVAILABLE)
            *err = client->nodes[i].error;
    return err->status;
}

/* The other members of a node's cluster are found through the registry that it names. */
static enum status find_registry(const struct welcome *welcome, enum transport transport,
                                 struct address *registry, struct error *err)
{
    char text[WIRE_ADDRESS_SIZE + WIRE_NAME_SIZE + sizeof "registry:///"];

    snprintf(text, sizeof text, "registry://%s/%s", welcome->registry, welcome->cluster);
    if (address_parse(text, registry, err) != STATUS_OK)
        return FAIL(err, STATUS_INVALID,
                    "that kvd is one member of a cluster; connect to registry://HOST[:PORT]/%s",
                    welcome->cluster);
    registry->transport = transport == TRANSPORT_SHM ? TRANSPORT_ANY : transport;
    return STATUS_OK;
}

static enum status connect_by_address(kvd_client *client, const struct address *address,
                                      struct error *err)
{
    struct target target = {.address = *address};
    struct address registry = *address;
    struct dialed connection;
    const struct welcome *welcome = &connection.welcome;
    uint64_t deadline_ns = environment_now_ns(client->environment) + client->timeout_ns;
    enum status status = dial_now(client->environment, &target, &client->credentials, deadline_ns,
                                  -1, &connection, err);
    if (status != STATUS_OK)
        return status;

    client->members = welcome->members;
    memcpy(client->cluster, welcome->cluster, WIRE_NAME_SIZE);
    if (welcome->members.count > 1)
        status = find_registry(welcome, address->transport, &registry, err);
    if (status == STATUS_OK)
        status = open_nodes(client, &registry, err);
    if (status != STATUS_OK) {
        connection.link->ops->close(connection.link, false);
        return status;
    }

    struct node *node = &client->nodes[welcome->node];
    node->target.address = *address;
    status = node_adopt(node, &connection);
    if (status != STATUS_OK)
        *err = node->error;
    return status;
}

kvd_status environment_connect(struct environment *environment, const char *text,
                               const kvd_options *options, kvd_client **result)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    struct error *err = handle_last_error();
    char default_text[WIRE_ADDRESS_SIZE];
    struct address address;

    if (!result)
        return REFUSE(STATUS_INVALID, "kvd_connect() needs somewhere to put the handle");
    *result = NULL;
    pthread_once(&once, watch_for_forks);
    kvd_client *client = calloc(1, sizeof *client);
    if (!client)
        return REFUSE(STATUS_NO_MEMORY, "out of memory for a handle");
    client->environment = environment;
    client->generation = handle_generation;
    client->epoll_fd = client->timer_fd = -1;
    op_queue_init(&client->done);
    client->wanted = SIZE_MAX;

    enum status status = address_parse(text ? text : address_default(default_text), &address, err);
    if (status == STATUS_OK)
        status = take_options(client, options, err);
    if (status == STATUS_OK)
        status = open_descriptors(client, err);
    if (status == STATUS_OK)
        status = address.cluster[0] ? connect_by_name(client, &address, err)
                                    : connect_by_address(client, &address, err);
    if (status == STATUS_OK)
        *result = client;
    else
        kvd_close(client);
    return (kvd_status)status;
}

kvd_status kvd_connect(const char *address, const kvd_options *options, kvd_client **client)
{
    return environment_connect(NULL, address, options, client);
}

/* A value becomes the caller's only when kvd_poll() hands its operation back. */
static void free_unclaimed_values(kvd_client *client)
{
    for (kvd_op *op; (op = op_queue_pop(&client->done));) {
        if (op->type == KVD_GET && (op->flags & KVD_ALLOCATE) && op->status == KVD_OK) {
            free(op->value);
            op->value = NULL;
            op->status = KVD_UNAVAILABLE;
        }
    }
}

void kvd_close(kvd_client *client)
{
    if (!client)
        return;

    bool forked = handle_is_inherited(client);
    if (!forked)
        buffers_withdraw_devices(client);
    for (uint32_t i = 0; i < client->node_count; i++)
        node_close(&client->nodes[i], forked);
    free_unclaimed_values(client);
    buffers_close(client, forked);
    if (client->epoll_fd >= 0)
        close(client->epoll_fd);
    if (client->timer_fd >= 0)
        close(client->timer_fd);
    free(client->nodes);
    explicit_bzero(&client->credentials, sizeof client->credentials);
    free(client);
}
