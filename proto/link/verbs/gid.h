/* Choosing among the entries of a port's GID table. */
#pragma once

#include "proto/link/verbs/port.h"

/* Sets the port's GID, its index, interface and reason. */
enum status gid_choose(struct port *port, uint32_t table_size, const struct port_wish *wish,
                       struct error *err);

/* Lists up to `most` of the port's GIDs, each once, and returns their number. */
uint32_t gid_list(const struct port *port, uint8_t (*gids)[16], uint32_t most);

/* The IP address that a RoCE GID stands for. */
struct sockaddr_storage gid_to_address(const uint8_t gid[16]);

/* The other way round. False for NULL, and for what is not an IP address. */
bool gid_from_address(const struct sockaddr *address, uint8_t gid[16]);

char *gid_format(char out[DEVICE_TEXT_SIZE], const uint8_t gid[16]);
