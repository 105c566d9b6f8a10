#include "daemon/cluster/seal.h"

#include <inttypes.h>
#include <stdlib.h>

#define PURPOSE "kvd cluster map"

void seal_again(const struct secret *secret, struct bytes sealed)
{
    struct bytes content = seal_content(sealed);

    secret_sign(secret, PURPOSE, content, (uint8_t *)content.data + content.size);
}

struct bytes seal_map(const struct secret *secret, const struct slot_map *map)
{
    uint8_t *data = malloc(SLOT_MAP_MOST_BYTES + SECRET_MAC_SIZE);

    if (!data)
        return bytes_of(NULL, 0);

    struct bytes sealed = bytes_of(data, slot_map_encode(map, data) + SECRET_MAC_SIZE);
    seal_again(secret, sealed);
    return sealed;
}

/* A cluster without a secret seals with a key of zeros. */
static bool is_sealed_by(const struct secret_pair *secrets, struct bytes content)
{
    const uint8_t *mac = content.data + content.size;

    return secret_verify(&secrets->first, PURPOSE, content, mac) ||
           (secrets->second.present && secret_verify(&secrets->second, PURPOSE, content, mac));
}

enum status seal_open(const struct secret_pair *secrets, const char *name, uint64_t cluster_id,
                      struct bytes sealed, struct slot_map **map, struct error *err)
{
    struct bytes content = seal_content(sealed);
    struct slot_map *opened;
    enum status status = slot_map_decode(content, &opened, err);

    if (status == STATUS_INVALID)
        return FAIL(err, status,
                    "cannot use %s: %s; if it is another program's, choose another cluster.name, "
                    "and otherwise delete it, and a member will write its own map back",
                    name, err->text);
    if (status != STATUS_OK)
        return FAIL(err, status, "cannot use %s: %s", name, err->text);

    if (cluster_id != 0 && opened->cluster_id != cluster_id)
        status = FAIL(err, STATUS_WRONG_OWNER,
                      "%s is the map of another cluster (%016" PRIx64 ") than the one that this "
                      "node's data belongs to (%016" PRIx64 "); check cluster.name, cluster.etcd "
                      "and storage.dir, or join that cluster with an empty storage.dir",
                      name, opened->cluster_id, cluster_id);
    else if (!is_sealed_by(secrets, content))
        status = FAIL(err, STATUS_DENIED,
                      "%s was made with another secret; give this node an exact copy of the other "
                      "nodes' auth.secret_file",
                      name);
    if (status == STATUS_OK)
        *map = opened;
    else
        free(opened);
    return status;
}
