/* The registry's records as bytes, with no I/O and no clock. docs/protocol.md gives the format. */
#pragma once

#include "proto/registry/registry.h"

enum {
    RECORD_VERSION = 1,
    RECORD_MAX_SIZE = 8192,
    RECORD_KEY_SIZE = 160,
    RECORD_MAX_SKEW_MS = 5 * 60 * 1000 /* between a record's date and its reader's clock */
};

enum record_kind { RECORD_MEMBERS = 1, RECORD_NODE = 2, RECORD_CLIENT = 3 };

/* Of `node`, RECORD_MEMBERS uses only the name and the members, and RECORD_CLIENT only rdma. */
struct record {
    uint64_t dated_ms;
    struct node_record node;
};

/* What binds a record to its place, its cluster and its time. */
struct record_context {
    enum record_kind kind;
    const char *key;
    const struct secret *secret;
    bool allow_anonymous; /* see registry_allow_anonymous() */
    uint64_t unix_ms;
    bool ignores_signatures;
};

/* The result points into buffer, and is empty if a count or size in node is out of bounds. */
struct bytes record_encode(uint8_t buffer[RECORD_MAX_SIZE], const struct record_context *context,
                           const struct node_record *node);

/*
 * Takes any bytes. STATUS_DENIED if the secrets differ, and STATUS_NOT_FOUND for a record that is
 * foreign, damaged, misplaced, stale or of another version. The message completes "the record ".
 */
enum status record_decode(struct bytes in, const struct record_context *context,
                          struct record *record, struct error *err);
