#include "proto/registry/memcached.h"

#include <errno.h>
#include <libmemcached/memcached.h>

#include "proto/base/clock.h"

/* TCP sends a lost SYN again after a second, and the timeout leaves room for that. */
enum { TIMEOUT_MS = 1300, SLOW_FAILURE_MS = 250, REST_MS = 3000 };

struct memcached_call {
    enum { CALL_GET, CALL_SET, CALL_DELETE } type;
    const char *key;
    struct bytes value;
    uint32_t lifetime_s;
    uint8_t *found;
    size_t capacity;
    size_t found_size;
};

void registry_server_disconnect(struct registry_server *server)
{
    if (!server->handle)
        return;
    /* libmemcached says goodbye and waits for the answer, which a hung server never gives. */
    memcached_behavior_set(server->handle, MEMCACHED_BEHAVIOR_POLL_TIMEOUT, 0);
    memcached_free(server->handle);
    server->handle = NULL;
}

static memcached_return_t make_handle(struct registry_server *server)
{
    server->handle = memcached_create(NULL);
    /* The Python package loads libmemcached only now, and reports a missing one in this way. */
    if (!server->handle)
        return errno == ELIBACC ? MEMCACHED_NOT_SUPPORTED : MEMCACHED_MEMORY_ALLOCATION_FAILURE;
    memcached_behavior_set(server->handle, MEMCACHED_BEHAVIOR_VERIFY_KEY, 1);
    memcached_behavior_set(server->handle, MEMCACHED_BEHAVIOR_NOREPLY, 1);
    memcached_behavior_set(server->handle, MEMCACHED_BEHAVIOR_TCP_NODELAY, 1);
    memcached_behavior_set(server->handle, MEMCACHED_BEHAVIOR_CONNECT_TIMEOUT, TIMEOUT_MS);
    memcached_behavior_set(server->handle, MEMCACHED_BEHAVIOR_POLL_TIMEOUT, TIMEOUT_MS);
    return memcached_server_add(server->handle, server->endpoint.host, server->endpoint.port);
}

/* In place of memcached_get(), which aborts if a server sends two values. */
static memcached_return_t fetch(memcached_st *handle, struct memcached_call *call)
{
    size_t key_size = strlen(call->key);
    memcached_return_t result = memcached_mget(handle, &call->key, &key_size, 1);
    memcached_result_st item;

    if (result != MEMCACHED_SUCCESS)
        return result;
    memcached_result_create(handle, &item);
    if (memcached_fetch_result(handle, &item, &result)) {
        size_t size = memcached_result_length(&item);
        bool is_ours = bytes_equal(
            bytes_of(memcached_result_key_value(&item), memcached_result_key_length(&item)),
            bytes_of(call->key, key_size));

        call->found_size = is_ours && size <= call->capacity ? size : 0;
        if (call->found_size > 0)
            memcpy(call->found, memcached_result_value(&item), call->found_size);
        if (!is_ours || memcached_fetch_result(handle, &item, &result))
            result = MEMCACHED_PROTOCOL_ERROR;
        else if (result == MEMCACHED_END)
            result = MEMCACHED_SUCCESS;
    } else if (memcached_failed(memcached_last_error(handle))) {
        /* A timeout or a complaint would pass for a miss. */
        result = memcached_last_error(handle);
    }
    memcached_result_free(&item);
    return result;
}

/*
 * libmemcached aborts on some unexpected answers to a write. So writes ask for no answer, and a
 * get of the same key shows how they went.
 */
static memcached_return_t attempt(struct registry_server *server, struct memcached_call *call)
{
    memcached_return_t result = server->handle ? MEMCACHED_SUCCESS : make_handle(server);
    size_t key_size = strlen(call->key);

    if (result == MEMCACHED_SUCCESS && call->type == CALL_SET)
        result = memcached_set(server->handle, call->key, key_size, (const char *)call->value.data,
                               call->value.size, call->lifetime_s, 0);
    if (result == MEMCACHED_SUCCESS && call->type == CALL_DELETE)
        result = memcached_delete(server->handle, call->key, key_size, 0);
    if (result == MEMCACHED_SUCCESS)
        result = fetch(server->handle, call);
    return call->type == CALL_SET && result == MEMCACHED_NOTFOUND ? MEMCACHED_NOTSTORED : result;
}

static const char *cause_of(memcached_return_t result, bool slow)
{
    switch (result) {
    case MEMCACHED_HOST_LOOKUP_FAILURE:
        return "its name does not resolve; check the spelling";
    case MEMCACHED_NOT_SUPPORTED:
        return "libmemcached cannot be loaded; install it";
    case MEMCACHED_NOTSTORED:
    case MEMCACHED_SERVER_MEMORY_ALLOCATION_FAILURE:
        return "it does not keep what is written; give it more memory with its -m option";
    case MEMCACHED_MEMORY_ALLOCATION_FAILURE:
        return "its answer does not fit in memory; check the port";
    case MEMCACHED_CLIENT_ERROR:
    case MEMCACHED_ERROR:
    case MEMCACHED_PROTOCOL_ERROR:
    case MEMCACHED_SERVER_ERROR:
    case MEMCACHED_UNKNOWN_READ_FAILURE:
        return "the answer is not that of a memcached open to all; check the port";
    default:
        return slow ? "no answer in time; check that it runs and that no firewall hides it"
                    : "the connection was refused or closed; start it (systemctl start memcached) "
                      "and check its -l option";
    }
}

static enum status perform(struct registry_server *server, struct memcached_call *call)
{
    for (;;) {
        bool reused = server->handle != NULL;
        uint64_t started_ns = clock_now_ns();
        memcached_return_t result = attempt(server, call);

        if (result == MEMCACHED_SUCCESS || result == MEMCACHED_NOTFOUND) {
            server->state = (struct error){STATUS_OK, ""};
            server->slow_until_ns = 0;
            return result == MEMCACHED_SUCCESS ? STATUS_OK : STATUS_NOT_FOUND;
        }
        /* A handle that has failed shuns its server for seconds, and a new one does not. */
        registry_server_disconnect(server);
        uint64_t now_ns = clock_now_ns();
        bool slow = now_ns - started_ns > SLOW_FAILURE_MS * NS_PER_MS;
        if (reused && !slow)
            continue; /* The server may have restarted since the last call. */

        char name[ENDPOINT_TEXT_SIZE];
        server->slow_until_ns = slow ? now_ns + REST_MS * NS_PER_MS : 0;
        return FAIL(&server->state, STATUS_UNAVAILABLE, "cannot use the memcached at %s: %s",
                    endpoint_format(name, &server->endpoint), cause_of(result, slow));
    }
}

enum status registry_server_set(struct registry_server *server, const char *key, struct bytes value,
                                uint32_t lifetime_s)
{
    struct memcached_call call = {
        .type = CALL_SET, .key = key, .value = value, .lifetime_s = lifetime_s};

    return perform(server, &call);
}

enum status registry_server_delete(struct registry_server *server, const char *key)
{
    return perform(server, &(struct memcached_call){.type = CALL_DELETE, .key = key});
}

enum status registry_server_get(struct registry_server *server, const char *key, void *value,
                                size_t capacity, size_t *size)
{
    struct memcached_call call = {
        .type = CALL_GET, .key = key, .found = value, .capacity = capacity};
    enum status status = perform(server, &call);

    *size = call.found_size;
    return status;
}
