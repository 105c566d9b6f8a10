/* The rails of one connection, as its client asks for them. Threads: the link's main loop. */
#pragma once

#include "daemon/link/verbs/connection.h"

/* A VERBS_BULK. It replaces the rail that has its number, if there is one. */
enum status rails_take_request(struct connection *connection, const struct verbs_message *request,
                               struct error *err);

/* When the session ends. */
void rails_stop(struct connection *connection);
void rails_stop_one(struct connection *connection, uint8_t number);
