/* Opening and closing a handle, and what all the calls share. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "client/lib/api/connect.h"
#include "client/lib/api/private.h"
#include "proto/base/text.h"
#include "proto/base/version.h"

#define AS_CHECK(name, number, text) _Static_assert(KVD_##name == (number), "statuses must agree");
STATUSES(AS_CHECK)
#undef AS_CHECK

#define LONGEST_TIMEOUT_MS (UINT64_C(365) * 24 * 3600 * 1000)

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

struct bytes handle_decode_key(struct decoder *in)
{
    size_t size = decode_u16(in);
    struct bytes key = bytes_of(in->rest.data, MIN(size, in->rest.size));

    in->failed |= key.size < size || size > WIRE_MAX_KEY;
    in->rest = bytes_of(key.data + key.size, in->rest.size - key.size);
    return key;
}

kvd_status handle_check_node(const kvd_client *client, size_t node)
{
    if (!client || node >= kvd_node_count(client))
        return REFUSE(STATUS_INVALID, "there is no node %zu; see kvd_node_count()", node);
    return KVD_OK;
}

kvd_status handle_call(kvd_client *client, size_t node, struct call *call)
{
    if (handle_check_node(client, node) != KVD_OK)
        return KVD_INVALID;
    return (kvd_status)router_call(client->router, (uint32_t)node, call, handle_last_error());
}

static const char *given_or_environment(const char *given, const char *name)
{
    const char *value = given ? given : secure_getenv(name);

    return value && value[0] ? value : NULL;
}

/*
 * The program may change its directory, so the path is made absolute. Links in it are kept, since
 * changing one is a common way to replace a secret. A pipe cannot be read a second time.
 */
static void note_secret_file(struct credentials *credentials, const char *file)
{
    char directory[PATH_MAX] = "";
    struct stat about;

    if (stat(file, &about) != 0 || !S_ISREG(about.st_mode) ||
        (file[0] != '/' && !getcwd(directory, sizeof directory)) ||
        snprintf(credentials->secret_file, PATH_MAX, "%s%s%s", directory, directory[0] ? "/" : "",
                 file) >= PATH_MAX)
        credentials->secret_file[0] = '\0';
}

static enum status take_options(struct router_config *config, const kvd_options *given,
                                struct error *err)
{
    struct credentials *credentials = &config->credentials;
    kvd_options options = {0};

    if (handle_take_options(&options, sizeof options, given, err) != STATUS_OK)
        return err->status;
    config->timeout_ns =
        NS_PER_MS *
        (options.timeout_ms ? MIN(options.timeout_ms, LONGEST_TIMEOUT_MS) : KVD_DEFAULT_TIMEOUT_MS);

    const char *device = given_or_environment(options.rdma_device, "KVD_RDMA_DEVICE");
    if (device && strlen(device) >= sizeof credentials->rdma_device)
        return FAIL(err, STATUS_INVALID, "\"%s\" is not a list of RDMA devices; see ibv_devices",
                    ESCAPED(device));
    snprintf(credentials->rdma_device, sizeof credentials->rdma_device, "%s", device ? device : "");
    if (gpu_direct_from_environment(&credentials->gpu_direct, err) != STATUS_OK)
        return err->status;

    const char *user = given_or_environment(options.user, "KVD_USER");
    if (user && !placement_name_is_valid(user))
        return FAIL(err, STATUS_INVALID,
                    "\"%s\" cannot name a user; use 1 to %d letters, digits, '.', '_' or '-'",
                    ESCAPED(user), WIRE_NAME_SIZE - 1);
    snprintf(credentials->user, sizeof credentials->user, "%s", user ? user : "");

    if (options.secret)
        return secret_from_bytes(&credentials->secrets.first,
                                 bytes_of(options.secret, options.secret_size), err);
    const char *file = given_or_environment(options.secret_file, "KVD_SECRET_FILE");
    if (!file && user)
        return FAIL(err, STATUS_DENIED,
                    "the user \"%s\" needs its secret; name it with --secret-file or "
                    "$KVD_SECRET_FILE",
                    user);
    if (!file)
        return STATUS_OK;
    note_secret_file(credentials, file);
    return secret_from_file(&credentials->secrets.first, file, err);
}

kvd_status environment_connect(struct environment *environment, const char *text,
                               const kvd_options *options, kvd_client **result)
{
    struct error *err = handle_last_error();
    struct router_config config = {.environment = environment};
    char default_text[WIRE_ADDRESS_SIZE];
    struct address address;

    if (!result)
        return REFUSE(STATUS_INVALID, "kvd_connect() needs somewhere to put the handle");
    *result = NULL;
    kvd_client *client = calloc(1, sizeof *client);
    if (!client)
        return REFUSE(STATUS_NO_MEMORY, "out of memory for a handle");

    enum status status = address_parse(text ? text : address_default(default_text), &address, err);
    if (status == STATUS_OK)
        status = take_options(&config, options, err);
    if (status == STATUS_OK)
        status = router_connect(&config, &address, &client->router, err);
    explicit_bzero(&config, sizeof config);
    if (status == STATUS_OK)
        *result = client;
    else
        free(client);
    return (kvd_status)status;
}

kvd_client *handle_of_router(struct router *router)
{
    kvd_client *client = calloc(1, sizeof *client);

    if (client)
        client->router = router;
    else
        router_close(router);
    return client;
}

kvd_status kvd_connect(const char *address, const kvd_options *options, kvd_client **client)
{
    return environment_connect(NULL, address, options, client);
}

void kvd_close(kvd_client *client)
{
    if (client)
        router_close(client->router);
    free(client);
}
