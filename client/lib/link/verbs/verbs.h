/* The client's end of the verbs link. link.h has the rules. */
#pragma once

#include "client/lib/link/link.h"
#include "proto/registry/registry.h"

/* Ends all registrations of memory that no move uses any more. */
void verbs_deregister(struct exposed *memory);

/* Meets the server through librdmacm. */
enum status verbs_dial(const struct endpoint *endpoint, const struct dial *dial, struct link **link,
                       struct error *err);

/* Meets the server through the registry, without librdmacm. */
enum status verbs_dial_record(struct registry *registry, const struct node_record *record,
                              const struct dial *dial, struct link **link, struct error *err);
