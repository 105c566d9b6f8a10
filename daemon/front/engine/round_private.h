/*
 * The operations of one connection's round in a routed front. Members answer in any order, so each
 * get has a part of the connection's own memory for its value. A get whose value turns out not to
 * fit there is sent again with more, and fewer then go in one round.
 *
 * Threads: the connection's worker's.
 */
#pragma once

#include "daemon/front/engine/routing_private.h"

enum { FRONT_ROUND_ROOM = 32 << 10 };

struct front_routed_round {
    struct front_worker *worker;
    struct front_calls calls;
    uint32_t used;           /* of the room */
    uint32_t expected;       /* the least room for each get */
    uint32_t largest;        /* of the inline values that the round has found, or 0 */
    kvd_op ops[FRONT_BATCH]; /* by their requests' places in the batch */
    uint8_t room[FRONT_ROUND_ROOM];
};

void front_round_init(struct front_routed_round *round, struct front_worker *worker,
                      struct front_sender *sender);

/*
 * Sends the operation of the request at `place`, in a batch of `count`. It copies the key if asked.
 * False if the round is full, which it never is for its first operation.
 */
bool front_round_send(struct front_routed_round *round, uint32_t place, uint32_t count,
                      const struct wire_op *op, bool copies_key);

/* Once all the round's operations are back. False for a read that must be sent again. */
bool front_round_receive(struct front_routed_round *round, uint32_t place,
                         struct local_reply *reply);

/* The cause of a failure, as front_routing_explain() gives it, even after later rounds. */
const char *front_round_explain(struct front_routed_round *round, uint32_t place, struct bytes key);
