#include "daemon/front/engine/round_private.h"

_Static_assert(FRONT_ROUND_ROOM >= WIRE_MAX_KEY + WIRE_MAX_INLINE, "any one operation fits");

void front_round_init(struct front_routed_round *round, struct front_worker *worker,
                      struct front_sender *sender)
{
    round->worker = worker;
    round->calls = (struct front_calls){.sender = sender};
    round->used = round->expected = round->largest = 0;
}

static void begin(struct front_routed_round *round)
{
    if (round->largest > 0)
        round->expected = round->largest;
    round->used = round->largest = 0;
}

bool front_round_send(struct front_routed_round *round, uint32_t place, uint32_t count,
                      const struct wire_op *op, bool copies_key)
{
    if (round->calls.pending == 0)
        begin(round);

    struct wire_op sent = *op;
    uint8_t *room = round->room + round->used;
    uint32_t left = FRONT_ROUND_ROOM - round->used;
    uint32_t key_size = copies_key ? (uint32_t)op->key.size : 0;
    uint32_t share = (left - MIN(left, key_size)) / (count - place);
    uint32_t value_size =
        op->code == OP_GET ? MIN(MAX(share, round->expected), WIRE_MAX_INLINE) : 0;

    if (key_size + value_size > left)
        return false;
    if (copies_key)
        sent.key = bytes_of(memcpy(room, op->key.data, key_size), key_size);
    round->used += key_size + value_size;
    front_route(round->worker, &round->calls, &round->ops[place], &sent,
                (kvd_piece){room + key_size, value_size});
    return true;
}

bool front_round_receive(struct front_routed_round *round, uint32_t place,
                         struct local_reply *reply)
{
    const kvd_op *op = &round->ops[place];

    if (op->type == KVD_GET && op->value_size <= WIRE_MAX_INLINE) {
        round->largest = MAX(round->largest, (uint32_t)op->value_size);
        if (op->status == KVD_BUFFER_TOO_SMALL)
            return false;
    }
    *reply = (struct local_reply){.wire = front_reply_of(op)};
    return !front_must_repeat(round->worker, op);
}

const char *front_round_explain(struct front_routed_round *round, uint32_t place, struct bytes key)
{
    kvd_op op = round->ops[place];

    op.key = key.data; /* a copy in the room may have been written over */
    return front_routing_explain(round->worker, &op);
}
