/*
 * Messages on a session's control channel, which is reliable and keeps their bounds. The first
 * byte is the type. A reader ignores bytes after the fields that it knows, so messages can grow.
 *
 *   client                 server
 *   HELLO       ->
 *               <-         CHALLENGE
 *   PROOF       ->
 *               <-         WELCOME       (or REFUSAL, at any step)
 *   OPEN_LANE   ->                       (when it first needs a worker)
 *               <-         LANE
 *   INBOX       ->                       (when it first has a value to attach)
 *               <-         INBOX
 *               <-         FAREWELL      (when it stops cleanly)
 */
#pragma once

#include "proto/base/codec.h"
#include "proto/base/error.h"
#include "proto/placement/placement.h"

enum control_type {
    CONTROL_HELLO = 1,
    CONTROL_CHALLENGE = 2,
    CONTROL_PROOF = 3,
    CONTROL_WELCOME = 4,
    CONTROL_REFUSAL = 5,
    CONTROL_OPEN_LANE = 6,
    CONTROL_LANE = 7,
    CONTROL_FAREWELL = 8,
    CONTROL_INBOX = 9,
    /* From here on the types are a link's own. They count only after the WELCOME. */
    CONTROL_FIRST_SHM = 32,
    CONTROL_FIRST_VERBS = 64
};

/* In a HELLO. cluster.h has the lower bits. */
enum {
    FEATURE_FAREWELL = 1 << 2, /* the client understands a FAREWELL */
    /* It knows OP_CARRY, and on TCP it takes reply frames beyond those that its ring holds. */
    FEATURE_CARRY = 1 << 3
};

/* In a CHALLENGE: the server will refuse this session, because it is TCP in the clear. */
enum { FEATURE_TLS_ONLY = 1 << 5 };

enum { CONTROL_NONCE_SIZE = 32, CONTROL_PROOF_SIZE = 32 };

struct hello {
    uint16_t least_version;
    uint16_t most_version;
    uint64_t features;
    uint8_t nonce[CONTROL_NONCE_SIZE];
};

struct challenge {
    uint16_t version;
    uint64_t features;
    bool needs_secret;
    uint8_t nonce[CONTROL_NONCE_SIZE];
};

struct proof {
    bool has_secret;
    uint8_t mac[CONTROL_PROOF_SIZE];
};

struct welcome {
    struct proof proof;
    uint64_t session;
    uint64_t epoch; /* of the member list; 0 while that is declared in the settings */
    uint32_t workers;
    uint32_t frame_size;
    uint32_t park_us;
    uint32_t max_key;
    uint32_t max_value;
    uint32_t node; /* this node's place in members */
    char cluster[WIRE_NAME_SIZE];
    char registry[WIRE_ADDRESS_SIZE]; /* "HOST:PORT,...", or "" */
    struct members members;
};

struct lane_request {
    uint32_t worker;
    uint32_t reply_bytes; /* the client's credit: how much it can receive at once */
};

/* The largest values that a lane takes with OP_CARRY. 0 for none, as from a node that is older. */
struct carry_limits {
    uint32_t in_frames;
    uint32_t attached;
};

struct lane_grant {
    uint32_t worker;
    uint32_t request_slots; /* each a power of two */
    uint32_t reply_slots;
    uint32_t key; /* where the rings lie, in the link's terms */
    uint64_t address;
    struct error refusal; /* its status is STATUS_OK if the lane is granted */
    struct carry_limits carries;
};

/*
 * The node runs nothing more on this session. Every operation that it has run on a worker's lane
 * has its reply in the frames up to last_replies[worker], some of which may not have arrived.
 */
struct farewell {
    uint32_t workers;
    uint32_t last_replies[WIRE_MAX_WORKERS];
};

struct control {
    uint8_t type;
    union {
        struct hello hello;
        struct challenge challenge;
        struct {
            struct proof proof;
            /* A PROOF from the first release ends before these. */
            char user[WIRE_NAME_SIZE]; /* or "" */
            struct proof second_proof; /* by the second secret of a node that has two */
        };
        struct welcome welcome;
        struct error refusal;
        struct lane_request open_lane;
        struct lane_grant lane;
        struct farewell farewell;
        uint32_t inbox_size; /* the most that is wanted; in the answer, what there is, or 0 */
    };
};

/* The result points into buffer. */
struct bytes control_encode(uint8_t buffer[WIRE_MAX_CONTROL], const struct control *message);

/* False if the message is short, out of bounds, or of a type that is not listed above. */
bool control_decode(struct bytes bytes, struct control *message);
