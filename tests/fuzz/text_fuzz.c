/* What users type: addresses, sizes, times, CPU lists, settings and users. What is printed reads
 * back. */
#include <inttypes.h>
#include <stdlib.h>

#include "daemon/settings/settings.h"
#include "proto/base/units.h"
#include "tests/fuzz/fuzz.h"

enum { TEXT_ADDRESS, TEXT_UNITS, TEXT_FILE, TEXT_OPTION, TEXT_USERS, TEXT_KINDS };

static void check_endpoint(const struct endpoint *endpoint)
{
    char text[ENDPOINT_TEXT_SIZE];
    struct endpoint again;
    struct error err;

    CHECK(endpoint_parse(endpoint_format(text, endpoint), 0, &again, &err) == STATUS_OK);
    CHECK(strcmp(again.host, endpoint->host) == 0 && again.port == endpoint->port);
}

static void try_address(const char *text)
{
    struct address address;
    struct error err;
    enum status status = address_parse(text, &address, &err);

    if (status != STATUS_OK) {
        fuzz_check_error(status, &err);
    } else if (address.transport == TRANSPORT_SHM) {
        CHECK(strcmp(address.path, text) == 0);
    } else if (address.cluster[0]) {
        CHECK(placement_name_is_valid(address.cluster));
        CHECK(address.registry_count >= 1 && address.registry_count <= ADDRESS_MAX_REGISTRIES);
        for (uint32_t i = 0; i < address.registry_count; i++)
            check_endpoint(&address.registries[i]);
    } else {
        CHECK(address.host_count >= 1 && address.host_count <= ADDRESS_MAX_HOSTS);
        for (uint32_t i = 0; i < address.host_count; i++) {
            struct endpoint host = address_host(&address, i);
            check_endpoint(&host);
        }
    }
}

static void try_units(const char *text)
{
    char printed[UNITS_TEXT_SIZE];
    uint64_t number;
    uint64_t again;
    cpu_set_t cpus;
    struct error err;

    if (units_parse_size(text, &number, &err) == STATUS_OK) {
        CHECK(units_parse_size(units_format_size(printed, number), &again, &err) == STATUS_OK);
        CHECK(again == number && units_format_bytes(printed, number)[0] != '\0');
    } else {
        fuzz_check_error(STATUS_INVALID, &err);
    }
    if (units_parse_time(text, &number, &err) == STATUS_OK) {
        snprintf(printed, sizeof printed, "%" PRIu64 "ms", number);
        CHECK(units_parse_time(printed, &again, &err) == STATUS_OK && again == number);
    } else {
        fuzz_check_error(STATUS_INVALID, &err);
    }
    if (units_parse_cpus(text, &cpus, &err) == STATUS_OK)
        CHECK(CPU_COUNT(&cpus) > 0);
    else
        fuzz_check_error(STATUS_INVALID, &err);
}

/* The result goes to free(). */
static char *print_settings(const struct settings *settings)
{
    char *text;
    size_t size;
    FILE *out = open_memstream(&text, &size);

    CHECK(out);
    settings_print(settings, out);
    fclose(out);
    return text;
}

static void refuse_change(const char *name, const char *value, bool live)
{
    (void)value;
    (void)live;
    fuzz_fail(__FILE__, __LINE__, name);
}

static void try_settings(struct bytes file, const char *option)
{
    static struct settings settings;
    static struct settings again;
    struct error err;

    settings_init(&settings);
    enum status status = option ? settings_override(&settings, option, &err)
                                : settings_parse(&settings, "file", file, &err);
    if (status != STATUS_OK) {
        fuzz_check_error(status, &err);
        CHECK(option ? strncmp(err.text, "-o", 2) == 0 : strncmp(err.text, "file:", 5) == 0);
        return;
    }
    char *printed = print_settings(&settings);
    settings_init(&again);
    CHECK(settings_parse(&again, "printed", bytes_of_text(printed), &err) == STATUS_OK);
    settings_compare(&settings, &again, refuse_change);
    free(printed);
}

static enum status take_path_as_secret(struct secret *secret, const char *path, struct error *err)
{
    return secret_from_bytes(secret, bytes_of_text(path), err);
}

static void try_users(struct bytes text)
{
    static struct user_list list;
    struct error err;
    enum status status = user_list_parse(&list, "users.conf", text, take_path_as_secret, &err);

    if (status != STATUS_OK)
        fuzz_check_error(status, &err);
    for (uint32_t i = 0; status == STATUS_OK && i < list.count; i++) {
        const struct listed_user *user = &list.items[i];

        CHECK(placement_name_is_valid(user->name) && user_list_find(&list, user->name) == user);
        CHECK(user->secrets.first.present && user->rule.prefix_size <= USER_MAX_PREFIX);
    }
}

void fuzz_one(struct bytes input)
{
    if (input.size == 0)
        return;
    struct bytes rest = bytes_of(input.data + 1, input.size - 1);
    char *text = strndup(rest.size > 0 ? (const char *)rest.data : "", rest.size);
    int kind = input.data[0] % TEXT_KINDS;

    CHECK(text);
    if (kind == TEXT_ADDRESS)
        try_address(text);
    else if (kind == TEXT_UNITS)
        try_units(text);
    else if (kind == TEXT_USERS)
        try_users(rest);
    else
        try_settings(rest, kind == TEXT_OPTION ? text : NULL);
    free(text);
}

void fuzz_make_seeds(void)
{
    static const struct {
        uint8_t kind;
        const char *text;
    } seeds[] = {
        {TEXT_ADDRESS, "/run/kvd/kvd.sock"},
        {TEXT_ADDRESS, "rdma://[fe80::1%eth0]:7611"},
        {TEXT_ADDRESS, "tcp://localhost:1/"},
        {TEXT_ADDRESS, "registry://a:11211,b/default?transport=tcp"},
        {TEXT_UNITS, "1.5 GiB"},
        {TEXT_UNITS, "18446744073709551615"},
        {TEXT_UNITS, "250ms"},
        {TEXT_UNITS, "0-3,8"},
        {TEXT_FILE,
         "# a\nmemory = 4G; /* b */ listen = [\"a:1\", \"::1\"]\nrdma: { pkey = 0x8001 }"},
        {TEXT_FILE, "socket = \"/a\\\\b\" \"\\x41\"; // c\ncluster.members = (\"a\", \"b\");"},
        {TEXT_USERS,
         "users = ( # a\n{ name = web; secret_file = \"/etc/kvd/web.secret\"; prefix = 'w:' },\n"
         "{ name: \"b\", secret_file = /etc/kvd/b.secret; read_only = true; } );"},
        {TEXT_USERS, "users = [];"},
        {TEXT_ADDRESS, "tls://a,b:7612"},
        {TEXT_OPTION, "cpus=0-3,8"},
        {TEXT_OPTION, "storage.dir=\"/var/lib/kvd\""},
        {TEXT_OPTION, "cluster.members=a,b"},
        {TEXT_OPTION, "socket_mode=0660"},
    };
    static struct settings defaults;

    for (size_t i = 0; i < COUNT_OF(seeds); i++) {
        seed_part(seeds[i].kind, bytes_of_text(seeds[i].text));
        seed_end();
    }
    settings_init(&defaults);
    char *printed = print_settings(&defaults);
    seed_part(TEXT_FILE, bytes_of_text(printed));
    seed_end();
    free(printed);
}
