/*
 * What the two ends of the verbs link tell each other, as bytes. See docs/protocol.md.
 * A reader ignores bytes after the fields that it knows. Decoding returns false for what is
 * short, out of bounds, or not kvd's.
 */
#pragma once

#include "proto/link/address.h"
#include "proto/link/verbs/mailbox.h"
#include "proto/wire/control.h"

enum {
    MEETING_MAX_SIZE = 148, /* the private data of a rejection; also under the smallest MTU */
    MEETING_MAX_LISTENERS = 16
};

enum request_kinds { REQUESTS_UC = 1, REQUESTS_RC = 2 };

/* From the client: in a connection request's private data, or in its record in the registry. */
struct offer {
    struct place place;
    struct qp_end control;
    struct mailbox_name mailbox; /* where the answer goes, when meeting by name */
};

/* From the server: in the private data of its reply or rejection, or in a datagram. */
struct answer {
    uint64_t request_id;  /* the id that it answers, or 0 */
    struct error refusal; /* the rest counts only if its status is STATUS_OK */
    struct place place;
    struct qp_end control;
    struct fabric fabric;
    uint8_t request_kinds;
};

/* In a node's record: a mailbox that takes requests. */
struct listener_address {
    struct place place;
    struct fabric fabric;
    struct mailbox_name mailbox;
};

struct listener_addresses {
    uint32_t count;
    struct listener_address items[MEETING_MAX_LISTENERS];
};

/* Each result points into buffer. */
struct bytes offer_encode(uint8_t buffer[MEETING_MAX_SIZE], const struct offer *offer);
struct bytes answer_encode(uint8_t buffer[MEETING_MAX_SIZE], const struct answer *answer);
struct bytes meet_request_encode(uint8_t buffer[MEETING_MAX_SIZE], uint64_t id);
void listener_addresses_encode(struct qp_bytes *bytes, const struct listener_addresses *addresses);

bool offer_decode(struct bytes bytes, struct offer *offer);
bool answer_decode(struct bytes bytes, struct answer *answer);
bool meet_request_decode(struct bytes bytes, uint64_t *id);
bool listener_addresses_decode(const struct qp_bytes *bytes, struct listener_addresses *addresses);

/* The link's own messages on the control channel. */
enum verbs_message_type {
    VERBS_START = CONTROL_FIRST_VERBS, /* client: end, request_kind, mailbox */
    VERBS_STARTED,                     /* server: refusal, end */
    VERBS_ROUTE,       /* server, before a LANE and whenever it changes: worker, mailbox, key */
    VERBS_BULK,        /* client: end, max_reads, max_message, rail, rail_flags, pair */
    VERBS_BULK_READY,  /* server: refusal, end, rail */
    VERBS_GOODBYE,     /* either, at any time */
    VERBS_PORTS,       /* server, before a STARTED and whenever they change: ports */
    VERBS_SPARE,       /* client: end, pair */
    VERBS_SPARE_READY, /* server: refusal, end */
    VERBS_BULK_GONE    /* client, which has closed its end: rail */
};

enum { VERBS_MOST_RAILS = 16, VERBS_MOST_OFFERED = 16 };

enum rail_flags {
    RAIL_DISPENSABLE = 1, /* if it loses its peer the session goes on, and its moves come back */
    RAIL_PROBED = 2       /* the client will prove it with one empty SEND */
};

/* What a move carries to name its rail. It is never 0. */
static inline uint32_t rail_name(uint32_t server_port, uint32_t rail)
{
    return (server_port + 1) << 8 | rail;
}

static inline uint32_t rail_name_port(uint32_t name)
{
    return (name >> 8) - 1;
}

/* The two ports that a queue pair is to join. */
struct named_pair {
    uint8_t server_port; /* the index of one that was offered */
    struct place server;
    struct place client;
};

struct offered_port {
    uint8_t index; /* below DEVICE_MAX_PORTS, and the port's for as long as the server runs */
    struct place place;
    struct fabric fabric;
    bool near_gpu; /* no port is nearer to the GPU that holds the server's large values */
};

struct offered_ports {
    uint8_t met_on;    /* the index of the port on which the session began */
    uint8_t preferred; /* and of the one to which the server would have its requests go */
    uint32_t count;
    struct offered_port items[VERBS_MOST_OFFERED];
};

struct verbs_message {
    uint8_t type;
    uint8_t request_kind;
    uint8_t max_reads;
    uint32_t max_message;
    uint32_t worker;
    struct qp_end end;
    struct mailbox_name mailbox;
    struct error refusal;
    struct offered_ports ports;

    /* A ROUTE, BULK or BULK_READY from the first release ends before these. */
    bool is_extended;
    uint32_t key;
    uint8_t rail;
    uint8_t rail_flags;
    struct named_pair pair;
};

enum { VERBS_MESSAGE_MAX_SIZE = ERROR_TEXT_SIZE + 32 };

struct bytes verbs_message_encode(uint8_t buffer[VERBS_MESSAGE_MAX_SIZE],
                                  const struct verbs_message *message);

/* A type from a later release decodes, with no fields. */
bool verbs_message_decode(struct bytes bytes, struct verbs_message *message);
