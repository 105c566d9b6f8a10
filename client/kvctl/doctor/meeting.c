/* What a client needs before it can dial: the secret, and the cluster's records. */
#include <ctype.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "client/kvctl/doctor/doctor.h"
#include "proto/base/text.h"
#include "proto/registry/registry.h"

enum { LIST_TEXT_SIZE = 256 };

/* What editors add without showing it, and what then makes two copies differ. */
static const char *unseen_bytes(const char *text)
{
    size_t size = strlen(text);

    if (strncmp(text, "\xef\xbb\xbf", 3) == 0 || strncmp(text, "\xff\xfe", 2) == 0)
        return "starts with a byte-order mark";
    size -= size > 0 && text[size - 1] == '\n';
    size -= size > 0 && text[size - 1] == '\r' && text[size] == '\n';
    if (size > 0 && (isspace((unsigned char)text[0]) || isspace((unsigned char)text[size - 1])))
        return "has blank space or an empty line at one end";
    return NULL;
}

static void check_secret_file(struct doctor *doctor, const char *path)
{
    char text[SECRET_MAX_SIZE + sizeof "\r\n"];
    struct stat file;

    if (stat(path, &file) != 0 || !S_ISREG(file.st_mode))
        return;
    if (file.st_mode & (S_IROTH | S_IWOTH))
        finding(doctor, VERDICT_WARNING, "secret", "every user may open it; chmod o-rw %s",
                ESCAPED(path));
    if (doctor_read_file(path, text, sizeof text) && unseen_bytes(text))
        finding(doctor, VERDICT_NOTE, "secret",
                "it %s, which counts as part of the secret; if it is refused, copy the node's file "
                "with scp and not through an editor",
                unseen_bytes(text));
    explicit_bzero(text, sizeof text);
}

bool doctor_check_secret(struct doctor *doctor)
{
    const char *path =
        doctor->options.secret_file ? doctor->options.secret_file : getenv("KVD_SECRET_FILE");
    uint8_t fingerprint[SECRET_MAC_SIZE];
    struct error err;

    if (!path || path[0] == '\0') {
        finding(doctor, VERDICT_NOTE, "secret",
                "none is given, and only a kvd on the network may ask for one");
        return true;
    }
    if (secret_from_file(&doctor->secret, path, &err) != STATUS_OK) {
        finding(doctor, VERDICT_FAILURE, "secret", "%s", err.text);
        return false;
    }
    secret_sign(&doctor->secret, "fingerprint", bytes_of(NULL, 0), fingerprint);
    finding(doctor, VERDICT_OK, "secret",
            "%s has the fingerprint %04x, which must be the same on every host", ESCAPED(path),
            load_u16(fingerprint));
    check_secret_file(doctor, path);
    return true;
}

/* False if none answers. */
static bool check_servers(struct doctor *doctor, const struct registry *registry)
{
    const struct address *address = &doctor->address;
    bool any_answers = false;

    for (uint32_t i = 0; i < address->registry_count; i++)
        any_answers |= registry_server_state(registry, i)->status == STATUS_OK;
    for (uint32_t i = 0; i < address->registry_count; i++) {
        const struct error *state = registry_server_state(registry, i);
        char name[ENDPOINT_TEXT_SIZE];

        if (state->status == STATUS_OK)
            finding(doctor, VERDICT_OK, "registry", "the memcached at %s answers",
                    endpoint_format(name, &address->registries[i]));
        else
            finding(doctor, any_answers ? VERDICT_WARNING : VERDICT_FAILURE, "registry", "%s",
                    state->text);
    }
    return any_answers;
}

static void describe_member(struct doctor *doctor, const struct node_record *record)
{
    char address[ENDPOINT_TEXT_SIZE] = "no address";

    if (record->address_count > 0)
        endpoint_format(address, &record->addresses[0]);
    doctor->cluster_has_tcp |= record->address_count > 0;
    doctor->cluster_has_rdma |= record->rdma.size > 0;
    finding(doctor, VERDICT_OK, "member", "%s publishes %s%s for TCP, and %s", record->name,
            ESCAPED(address), record->address_count > 1 ? " and more" : "",
            record->rdma.size > 0 ? "an RDMA device" : "no RDMA device");
}

static void check_member(struct doctor *doctor, struct registry *registry, const char *name,
                         const struct members *members, const char *from)
{
    char own_list[LIST_TEXT_SIZE];
    char list[LIST_TEXT_SIZE];
    struct node_record record;
    struct error err;

    if (registry_read_node(registry, name, &record, &err) != STATUS_OK) {
        finding(doctor, VERDICT_FAILURE, "member", "%s %s: %s", name,
                registry_found_nothing(registry) ? "is down" : "cannot be found", err.text);
        return;
    }
    describe_member(doctor, &record);
    if (!members_equal(&record.members, members))
        finding(doctor, VERDICT_FAILURE, "member",
                "%s and %s disagree on the members: %s against %s; start every kvd with the same "
                "-o cluster.members=NAME,NAME,...",
                name, from, members_format(own_list, sizeof own_list, &record.members),
                members_format(list, sizeof list, members));
}

static bool check_cluster(struct doctor *doctor, struct registry *registry)
{
    char from[WIRE_NAME_SIZE];
    struct members members;
    struct error err;
    enum status status = registry_read_members(registry, &members, from, &err);

    if (!check_servers(doctor, registry))
        return false;
    if (status != STATUS_OK) {
        finding(doctor, VERDICT_FAILURE, status == STATUS_DENIED ? "secret" : "registry", "%s",
                err.text);
        return false;
    }
    for (uint32_t i = 0; i < members.count; i++)
        check_member(doctor, registry, members.names[i], &members, from);
    return doctor->cluster_has_tcp || doctor->cluster_has_rdma;
}

bool doctor_check_registry(struct doctor *doctor)
{
    const struct address *address = &doctor->address;
    struct registry *registry;
    struct error err;

    if (address->registry_count == 0) {
        finding(doctor, VERDICT_NOTE, "registry",
                "this address uses none; to check one: kvctl doctor registry://HOST/CLUSTER");
        return true;
    }
    if (registry_open(address->registries, address->registry_count, address->cluster,
                      &doctor->secret, &registry, &err) != STATUS_OK) {
        finding(doctor, VERDICT_FAILURE, "registry", "%s", err.text);
        return false;
    }
    /* A user lacks the secret that signs the records, which does not make its own wrong. */
    const char *user = doctor->options.user ? doctor->options.user : getenv("KVD_USER");
    if (user && user[0])
        registry_ignore_signatures(registry);
    bool found = check_cluster(doctor, registry);
    registry_close(registry);
    return found;
}
