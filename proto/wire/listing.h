/*
 * OP_SCAN and OP_CLEAR in a managed cluster. The request's VALUE is a set of slots, and the reply's
 * payload starts with a head that says which of them it covers. A worker leaves out the slots that
 * it is not serving. Only if that leaves none does it wait or refuse, as it would for a key.
 */
#pragma once

#include "proto/base/codec.h"
#include "proto/placement/map.h"
#include "proto/wire/op.h"

/* On a clear: it is for the node's copies of slots that others lead, and counts nothing. */
enum { OP_OF_BACKUPS = OP_LAST };

enum { LISTING_SLOTS_SIZE = SLOT_COUNT / 8 };

struct listing_head {
    uint64_t seed; /* of the worker's order: see listing_place() */
    uint32_t workers;
    uint32_t epoch; /* of the worker's map */
    bool has_holes; /* other copies of these slots may have keys that this one has dropped */
    struct slot_set slots;
};

void listing_slots_encode(struct encoder *out, const struct slot_set *slots);
void listing_slots_decode(struct decoder *in, struct slot_set *slots);

void listing_head_encode(struct encoder *out, const struct listing_head *head);
void listing_head_decode(struct decoder *in, struct listing_head *head);

/* A key's place in a worker's order. A cursor has passed exactly the keys whose place is lower. */
uint64_t listing_place(struct bytes key, uint64_t seed);
