/*
 * What the two ends of the verbs link tell each other, as bytes. docs/rdma.md has the layouts.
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
    VERBS_ROUTE,                       /* server, before a LANE: worker, mailbox */
    VERBS_BULK,                        /* client: end, max_reads, max_message */
    VERBS_BULK_READY,                  /* server: refusal, end */
    VERBS_GOODBYE                      /* either, at any time */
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
};

enum { VERBS_MESSAGE_MAX_SIZE = ERROR_TEXT_SIZE + 32 };

struct bytes verbs_message_encode(uint8_t buffer[VERBS_MESSAGE_MAX_SIZE],
                                  const struct verbs_message *message);

/* A type from a later release decodes, with no fields. */
bool verbs_message_decode(struct bytes bytes, struct verbs_message *message);
