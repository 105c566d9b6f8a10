/* A map as etcd and the disk hold it: its bytes, then their MAC under the cluster's secret. */
#pragma once

#include "proto/auth/secret.h"
#include "proto/placement/slots.h"

/* The caller frees the result's data, which is NULL if there is no memory. */
struct bytes seal_map(const struct secret *secret, const struct slot_map *map);

/* Replaces the seal in a result of seal_map(). */
void seal_again(const struct secret *secret, struct bytes sealed);

/* The map's own bytes. */
static inline struct bytes seal_content(struct bytes sealed)
{
    return bytes_of(sealed.data, sealed.size - MIN(sealed.size, (size_t)SECRET_MAC_SIZE));
}

/*
 * Reads what etcd holds under the key that `name` describes. Fails, with the remedy, unless it is a
 * whole map with the seal of one of these secrets, and of this cluster if cluster_id is not 0.
 */
enum status seal_open(const struct secret_pair *secrets, const char *name, uint64_t cluster_id,
                      struct bytes sealed, struct slot_map **map, struct error *err);
